"""One worker's view of the host tier. A slot holds one block of one cache group.

A block that was saved lies there in the device's byte order, and one that was fetched in that of the pool's objects. So
the CPU reorders neither.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.layout import Axis, Layer, Layout, TensorView
from vllm_ascend_kv.memory.plan import Int64Array, Region, Repeat, strided_plan
from vllm_ascend_kv.store.host_memory import HostMemory
from vllm_ascend_kv.store.jobs import DeviceBlock
from vllm_ascend_kv.store.keys import in_model_order
from vllm_ascend_kv.store.loading import BlockLoader, TensorLoad

_SlotNumbers = TypeVar("_SlotNumbers", int, Int64Array)


class _SlotPart(NamedTuple):
    """One tensor's share of a slot."""

    view: TensorView  # As if the slot at address 0 were block 0.
    load: TensorLoad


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
    return _SlotPart(in_slot, TensorLoad(saving.reversed(), kernel_blocks * view.block_stride))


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
        self.layers = {layer.name: layer for layer in sorted(layout.layers, key=lambda each: in_model_order(each.name))}
        self.saved_layers: dict[str, Layer] = {}  # As they lie in a saved block's slot.
        self.fetched_loads: Mapping[str, list[TensorLoad]] = {}  # By layer. `PoolTransfers.use` sets it.
        self._saved_loads: dict[str, list[TensorLoad]] = {}
        self._group_bytes = [0] * len(layout.groups)
        for layer in self.layers.values():
            parts, group = [], layout.groups[layer.group]
            for view in layer.views:
                parts.append(_part(view, group.kernel_blocks(view), self._group_bytes[layer.group]))
                self._group_bytes[layer.group] += parts[-1].load.plan.nbytes
            self.saved_layers[layer.name] = _in_slot(layer, parts)
            self._saved_loads[layer.name] = [part.load for part in parts]
        self._copier = Copier(device, [*regions, memory.region])
        self.loader = BlockLoader(device, [*regions, memory.region], tensors)

    def address(self, slot: _SlotNumbers) -> _SlotNumbers:
        return self.memory.region.start + slot * self.memory.slot_bytes

    def nbytes(self, moves: Sequence[DeviceBlock]) -> int:
        return sum(self._group_bytes[move.group] for move in moves)

    def save(self, moves: Sequence[DeviceBlock], layers: Sequence[str]) -> None:
        kinds = self._by_kind((move for move in moves if self.memory.writes(move.slot)), layers)
        self._copier.copy([each.for_blocks(*where).reversed() for tensors, *where in kinds for each in tensors])

    def load(self, moves: Sequence[DeviceBlock], layers: Sequence[str]) -> None:
        for kind in self._by_kind(moves, layers):
            self.loader.load(*kind)

    def _by_kind(
        self, moves: Iterable[DeviceBlock], layers: Sequence[str]
    ) -> Iterator[tuple[list[TensorLoad], Int64Array, Int64Array]]:
        """For each cache group and byte order: its tensors among the layers, its slots' addresses, and its blocks."""
        kinds: dict[tuple[int, bool], list[tuple[int, int]]] = defaultdict(list)
        for move in moves:
            kinds[move.group, move.is_fetched].append((move.slot, move.block))
        for (group, is_fetched), pairs in kinds.items():
            loads = self.fetched_loads if is_fetched else self._saved_loads
            if tensors := [load for name in layers if self.layers[name].group == group for load in loads[name]]:
                slots, blocks = np.array(pairs, np.int64).T
                yield tensors, self.address(slots), blocks

    def close(self) -> None:
        self.loader.close()
        self.memory.close()
