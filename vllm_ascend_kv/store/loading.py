"""Copies blocks from the host tier's slots to the KV cache.

A direct load into an NPU takes a task for each head or tensor of each block, which costs more than the bytes do. So
many blocks go through a buffer on the device: one task brings a block's share of several layers, and one gather spreads
a tensor's share of all the blocks.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.cutting import joined
from vllm_ascend_kv.memory.device import Buffer, Device, Npu
from vllm_ascend_kv.memory.plan import Int64Array, Plan, Region
from vllm_ascend_kv.options.parsing import log_once
from vllm_ascend_kv.threads import DaemonExecutor

THREADS = 2  # One fills its buffer while the other's is spread.
PIECE_BYTES = 32 << 20  # What a thread loads at a time, and the size of its buffer.
MAX_PIECE_BLOCKS = 64  # With more, a piece would have too few layers of each.
TASKS_PER_GATHER = 24  # Its two launches take as long as this many copy tasks.


@dataclass(frozen=True, eq=False)
class TensorLoad:
    """How one tensor's share of a block gets from a slot to the device."""

    plan: Plan  # From a slot at address 0 to block 0. An entry's bytes lie together in the slot.
    block_pitch: int  # The bytes from one block to the next on the device.

    def for_blocks(self, slots: Int64Array, blocks: Int64Array) -> Plan:
        """The plan for these blocks, whose slots have these addresses."""
        return _repeated(self.plan, slots, blocks * self.block_pitch)

    @cached_property
    def nbytes(self) -> int:
        return self.plan.nbytes

    def tasks(self, has_2d_copies: bool) -> int:
        """For one block, loaded directly. The longest repeat becomes the height of a 2D copy."""
        height = max((repeat.count for repeat in self.plan.repeats), default=1) if has_2d_copies else 1
        return len(self.plan) * self.plan.runs_per_entry // height


class _Piece(NamedTuple):
    """Some tensors of some blocks."""

    tensors: tuple[TensorLoad, ...]
    slots: Int64Array
    blocks: Int64Array

    def is_worth_a_buffer(self, has_2d_copies: bool) -> bool:
        tasks = len(self.blocks) * sum(tensor.tasks(has_2d_copies) for tensor in self.tensors)
        fits = len(self.blocks) * sum(tensor.nbytes for tensor in self.tensors) <= PIECE_BYTES
        return fits and tasks > len(self.blocks) + len(self.tensors) * TASKS_PER_GATHER


class BlockLoader:
    """Loads in pieces, on threads of its own. `regions` are the cache's and the slots'. Any thread may call `load`."""

    def __init__(self, device: Device, regions: Sequence[Region], tensors: Sequence[Tensor]) -> None:
        self._device, self._regions, self._tensors = device, regions, tensors
        self._copier = Copier(device, regions)
        self._npu: Npu | None = None  # Set once there are buffers.
        self._buffers: SimpleQueue[Buffer] = SimpleQueue()
        self._threads = DaemonExecutor("piece", THREADS, device.enter_thread, quiet=True)

    def add_buffers(self) -> None:
        """Call it at most once, before any load. Without it, and on a CPU, every load is direct."""
        if isinstance(self._device, Npu):
            self._npu = self._device
            buffers = [self._npu.allocate(PIECE_BYTES) for _ in range(THREADS)]
            self._copier = Copier(self._npu, [*self._regions, *(buffer.region for buffer in buffers)], self._tensors)
            for buffer in buffers:
                self._buffers.put(buffer)

    def load(self, tensors: Sequence[TensorLoad], slots: Int64Array, blocks: Int64Array) -> None:
        """Copy from the slots, given by their addresses, to the blocks. Return or raise when nothing is under way."""
        copies = [self._threads.submit(partial(self._load, piece)) for piece in _pieces(tensors, slots, blocks)]
        wait(copies)
        for copy in copies:
            copy.result()

    def _load(self, piece: _Piece) -> None:
        if self._npu and piece.is_worth_a_buffer(self._npu.acl.has_2d_copies):
            buffer = self._buffers.get()
            try:
                return self._load_through(buffer, piece)
            except RuntimeError as error:  # A gather allocates, and a load that failed would end the engine.
                log_once(f"Loads from the host tier are slow while gathers fail: {type(error).__name__}.")
            finally:
                self._buffers.put(buffer)
        self._copier.copy([tensor.for_blocks(piece.slots, piece.blocks) for tensor in piece.tensors])

    def _load_through(self, buffer: Buffer, piece: _Piece) -> None:
        upload, in_buffer = _compacted(piece.tensors)
        places = buffer.region.start + upload.nbytes * np.arange(len(piece.blocks))
        self._copier.copy([_repeated(upload, piece.slots, places)])
        # Joined, the tensors of one allocation share a gather.
        self._copier.copy(joined([tensor.for_blocks(places, piece.blocks) for tensor in in_buffer]))

    def close(self) -> None:
        self._threads.close()


def _repeated(plan: Plan, sources: Int64Array, targets: Int64Array) -> Plan:
    """The plan, shifted by each pair of offsets in turn."""
    source, target = np.add.outer(sources, plan.source), np.add.outer(targets, plan.target)
    return Plan(source.ravel(), target.ravel(), np.tile(plan.length, len(sources)), plan.repeats)


def _pieces(tensors: Sequence[TensorLoad], slots: Int64Array, blocks: Int64Array) -> Iterator[_Piece]:
    """Each has at most `PIECE_BYTES`, unless one tensor of one block has more."""
    most_blocks = min(MAX_PIECE_BLOCKS, max(1, PIECE_BYTES // max(tensor.nbytes for tensor in tensors)))
    rounds = -(-len(blocks) // most_blocks)
    for some_slots, some_blocks in zip(np.array_split(slots, rounds), np.array_split(blocks, rounds), strict=True):
        first = taken = 0
        for number, tensor in enumerate(tensors):
            if taken and (taken + tensor.nbytes) * len(some_blocks) > PIECE_BYTES:
                yield _Piece(tuple(tensors[first:number]), some_slots, some_blocks)
                first, taken = number, 0
            taken += tensor.nbytes
        yield _Piece(tuple(tensors[first:]), some_slots, some_blocks)


@lru_cache(maxsize=1024)
def _compacted(tensors: tuple[TensorLoad, ...]) -> tuple[Plan, list[TensorLoad]]:
    """The plan that copies only the tensors' bytes of a slot, without gaps; and their loads from that copy."""
    starts = np.concatenate([tensor.plan.source for tensor in tensors])
    sizes = np.concatenate([tensor.plan.length * tensor.plan.runs_per_entry for tensor in tensors])
    order = np.argsort(starts)
    packing = Plan(starts[order], starts[order], sizes[order]).packing(0)
    loads = []
    for tensor in tensors:
        in_buffer = packing.target[packing.source.searchsorted(tensor.plan.source)]
        loads.append(TensorLoad(replace(tensor.plan, source=in_buffer), tensor.block_pitch))
    return packing.merged(), loads
