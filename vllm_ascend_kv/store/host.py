"""One worker's part of the host tier. A slot holds one block of one cache group, in the device's own byte order."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.layout import Axis, Layout, TensorView
from vllm_ascend_kv.memory.plan import Int64Array, Plan, Region, Repeat, strided_plan
from vllm_ascend_kv.store.jobs import DeviceBlock

_SlotNumbers = TypeVar("_SlotNumbers", int, Int64Array)


class SlotPart(NamedTuple):
    """One tensor's share of a slot. Its axes are kernel blocks, rows, heads and tiles, with the slot's strides."""

    offset: int
    axes: tuple[Axis, ...]
    width: int
    block_pitch: int  # The bytes from one block to the next on the device.
    saving: Plan  # Copies the device's block 0 to a slot at address 0.


def _part(view: TensorView, kernel_blocks: int, offset: int) -> SlotPart:
    """Lay one block of a tensor out at `offset` in a slot: in the device's order of axes, but without gaps."""
    axes = (Axis(kernel_blocks, view.block_stride), view.rows, view.heads, view.tiles)
    outermost_first = sorted(range(len(axes)), key=lambda axis: -axes[axis].stride)
    dense = {
        axis: view.width * prod(axes[inner].count for inner in outermost_first[position + 1 :])
        for position, axis in enumerate(outermost_first)
    }
    repeats = (Repeat(axes[axis].count, axes[axis].stride, dense[axis]) for axis in outermost_first)
    saving = strided_plan(view.address, offset, view.width, repeats)
    in_slot = tuple(Axis(axis.count, dense[position]) for position, axis in enumerate(axes))
    return SlotPart(offset, in_slot, view.width, axes[0].count * view.block_stride, saving)


class HostTier:
    """One worker's host memory, cut into slots, and the copies between those and its KV cache.

    The scheduler's `HostIndex` decides what each slot holds. Any thread that has entered the device may call `save` and
    `load`, which return when the bytes have landed. They do not wait for the model's stream.
    """

    def __init__(
        self, layout: Layout, device: Device, regions: Sequence[Region], tensors: Sequence[Tensor], nbytes: int
    ) -> None:
        self.parts: dict[str, list[SlotPart]] = {}
        self._groups = {layer.name: layer.group for layer in layout.layers}
        self._group_bytes = [0] * len(layout.groups)
        for layer in layout.layers:
            self.parts[layer.name] = []
            for view in layer.views:
                part = _part(view, layout.groups[layer.group].kernel_blocks(view), self._group_bytes[layer.group])
                self.parts[layer.name].append(part)
                self._group_bytes[layer.group] += part.saving.nbytes
        self.slot_bytes = layout.block_bytes
        self.capacity = nbytes // self.slot_bytes
        if not self.capacity:
            raise ValueError(f"option 'host_size' is {nbytes} bytes, but one block takes {self.slot_bytes}")
        self.memory = device.allocate_host(self.capacity * self.slot_bytes)
        self._copier = Copier(device, [*regions, self.memory.region], tensors)

    def address(self, slot: _SlotNumbers) -> _SlotNumbers:
        return self.memory.region.start + slot * self.slot_bytes

    def nbytes(self, moves: Sequence[DeviceBlock]) -> int:
        return sum(self._group_bytes[move.group] for move in moves)

    def save(self, moves: Sequence[DeviceBlock], layers: Iterable[str]) -> None:
        self._copier.copy(self._saving(moves, layers))

    def load(self, moves: Sequence[DeviceBlock], layers: Iterable[str]) -> None:
        self._copier.copy([plan.reversed() for plan in self._saving(moves, layers)])

    def _saving(self, moves: Sequence[DeviceBlock], layers: Iterable[str]) -> list[Plan]:
        groups, blocks, slots = np.array(moves, np.int64).reshape(-1, 3).T
        by_group = {group: (blocks[groups == group], self.address(slots[groups == group])) for group in set(groups)}
        plans = []
        for name in layers:
            if self._groups[name] in by_group:
                blocks, addresses = by_group[self._groups[name]]
                for part in self.parts[name]:
                    first = part.saving
                    source, target = first.source + blocks * part.block_pitch, first.target + addresses
                    plans.append(Plan(source, target, first.length.repeat(len(blocks)), first.repeats))
        return plans
