"""One worker's view of the host tier. A slot holds one block of one cache group, in the device's own byte order."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.layout import Axis, Layer, Layout, TensorView
from vllm_ascend_kv.memory.plan import Int64Array, Plan, Region, Repeat, strided_plan
from vllm_ascend_kv.store.host_memory import HostMemory
from vllm_ascend_kv.store.jobs import DeviceBlock

_SlotNumbers = TypeVar("_SlotNumbers", int, Int64Array)


class _SlotPart(NamedTuple):
    """One tensor's share of a slot."""

    view: TensorView  # As if the slot at address 0 were block 0.
    block_pitch: int  # The bytes from one block to the next on the device.
    saving: Plan  # Copies the device's block 0 to that slot.


def _part(view: TensorView, kernel_blocks: int, offset: int) -> _SlotPart:
    """Lay one block of a tensor out at `offset` in a slot: in the device's order of axes, but without gaps."""
    axes = (Axis(kernel_blocks, view.block_stride), view.rows, view.heads, view.tiles)
    outermost_first = sorted(range(len(axes)), key=lambda axis: -axes[axis].stride)
    dense = {
        axis: view.width * prod(axes[inner].count for inner in outermost_first[position + 1 :])
        for position, axis in enumerate(outermost_first)
    }
    repeats = (Repeat(axes[axis].count, axes[axis].stride, dense[axis]) for axis in outermost_first)
    saving = strided_plan(view.address, offset, view.width, repeats)
    blocks, rows, heads, tiles = (Axis(axis.count, dense[position]) for position, axis in enumerate(axes))
    in_slot = replace(view, address=offset, block_stride=blocks.stride, rows=rows, heads=heads, tiles=tiles)
    return _SlotPart(in_slot, kernel_blocks * view.block_stride, saving)


def _in_slot(layer: Layer, parts: list[_SlotPart]) -> Layer:
    """The layer's tensors as they lie in a slot. Segments are of whole blocks, whose inner order a slot keeps."""
    segments = (
        replace(segment, address=part.view.address + segment.address - view.address)
        for segment in layer.segments
        for view, part in zip(layer.views, parts, strict=True)
        if 0 <= segment.address - view.address < view.width
    )
    return replace(layer, views=tuple(part.view for part in parts), segments=tuple(segments))


class HostTier:
    """Host memory, cut into slots, and the copies between those and one worker's KV cache.

    The scheduler's `HostIndex` decides what each slot holds. Any thread that has entered the device may call `save` and
    `load`, which return when the bytes have landed. They do not wait for the model's stream.
    """

    def __init__(
        self, layout: Layout, device: Device, regions: Sequence[Region], tensors: Sequence[Tensor], memory: HostMemory
    ) -> None:
        self.memory = memory
        self.layers: dict[str, Layer] = {}  # As they lie in a slot.
        self._parts: dict[str, list[_SlotPart]] = {}
        self._group_bytes = [0] * len(layout.groups)
        for layer in layout.layers:
            parts = self._parts[layer.name] = []
            for view in layer.views:
                parts.append(
                    _part(view, layout.groups[layer.group].kernel_blocks(view), self._group_bytes[layer.group])
                )
                self._group_bytes[layer.group] += parts[-1].saving.nbytes
            self.layers[layer.name] = _in_slot(layer, parts)
        self._copier = Copier(device, [*regions, memory.region], tensors)

    def address(self, slot: _SlotNumbers) -> _SlotNumbers:
        return self.memory.region.start + slot * self.memory.slot_bytes

    def nbytes(self, moves: Sequence[DeviceBlock]) -> int:
        return sum(self._group_bytes[move.group] for move in moves)

    def save(self, moves: Sequence[DeviceBlock], layers: Iterable[str]) -> None:
        self._copier.copy(self._saving([move for move in moves if self.memory.writes(move.slot)], layers))

    def load(self, moves: Sequence[DeviceBlock], layers: Iterable[str]) -> None:
        self._copier.copy([plan.reversed() for plan in self._saving(moves, layers)])

    def _saving(self, moves: Sequence[DeviceBlock], layers: Iterable[str]) -> list[Plan]:
        groups, blocks, slots = np.array(moves, np.int64).reshape(-1, 3).T
        by_group = {group: (blocks[groups == group], self.address(slots[groups == group])) for group in set(groups)}
        plans = []
        for name in layers:
            if (group := self.layers[name].group) in by_group:
                blocks, addresses = by_group[group]
                for part in self._parts[name]:
                    first = part.saving
                    source, target = first.source + blocks * part.block_pitch, first.target + addresses
                    plans.append(Plan(source, target, first.length.repeat(len(blocks)), first.repeats))
        return plans
