"""Scattered copies within an NPU, as PyTorch row gathers.

ACL has no batched copy within a device, so a hundred scattered blocks would cost a hundred calls. Viewing each
allocation as a matrix whose rows divide every run turns them into one `index_select` and one `index_copy_`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch

from vllm_ascend_kv.memory.plan import Int64Array, Plan

CHUNK_BYTES = 16 << 20  # Bounds the temporary between the two operations.
MAX_ROWS = 1 << 20  # Bounds the indices.
WORD = torch.int32  # Moved bit for bit, and faster than single bytes.


@dataclass(frozen=True)
class Gather:
    """A copy between two matrices on the device: row `rows[0, i]` of `source` goes to row `rows[1, i]` of `target`."""

    source: torch.Tensor
    target: torch.Tensor
    rows: Int64Array

    @property
    def _rows_per_chunk(self) -> int:
        return max(1, CHUNK_BYTES // int(self.source.shape[1] * self.source.element_size()))

    @property
    def device_calls(self) -> int:
        return 1 + 2 * ceil(self.rows.shape[1] / self._rows_per_chunk)

    def enqueue(self) -> None:
        with torch.inference_mode():  # A cache that was allocated in this mode can only be written in it.
            rows = torch.from_numpy(self.rows).to(self.source.device)
            for sources, targets in rows.split(self._rows_per_chunk, dim=1):
                self.target.index_copy_(0, targets, self.source.index_select(0, sources))


class Allocations:
    """The whole allocations behind some tensors, within which plans can become gathers. It never changes."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        by_start = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if tensor.numel()}
        self._bytes = [_whole_allocation(by_start[start]) for start in sorted(by_start)]
        self._starts = np.array(sorted(by_start), np.int64)
        self._ends = self._starts + np.array([len(memory) for memory in self._bytes], np.int64)

    def gathers(self, plan: Plan) -> list[Gather] | None:
        """The gathers that do a checked plan's work, or None if it leaves these allocations or needs too many rows."""
        if not self._bytes or len(plan) * plan.runs_per_entry > MAX_ROWS:
            return None
        runs = plan.flattened()
        addresses, lengths = np.stack([runs.source, runs.target]), runs.length
        owners = np.searchsorted(self._starts, addresses, side="right") - 1
        if (owners < 0).any() or (addresses + lengths > self._ends[owners]).any():
            return None
        offsets = addresses - self._starts[owners]
        pairs = owners[0] * len(self._bytes) + owners[1]
        gathers = []
        for pair in np.unique(pairs):
            source, target = divmod(int(pair), len(self._bytes))
            gather = _gather(
                self._bytes[source], self._bytes[target], offsets[:, pairs == pair], lengths[pairs == pair]
            )
            if gather is None:
                return None
            gathers.append(gather)
        return gathers


def _whole_allocation(tensor: torch.Tensor) -> torch.Tensor:
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((elements,), (1,), 0).view(torch.uint8)


def _gather(source: torch.Tensor, target: torch.Tensor, offsets: Int64Array, lengths: Int64Array) -> Gather | None:
    """One gather for the runs between two allocations. `offsets` has a row for the source and one for the target."""
    lows, highs = offsets.min(axis=1), (offsets + lengths).max(axis=1)
    offsets = offsets - lows[:, None]
    row_bytes = int(np.gcd(np.gcd.reduce(offsets, axis=None), np.gcd.reduce(lengths)))
    counts = lengths // row_bytes
    if counts.sum() > MAX_ROWS:
        return None
    row_in_run = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    rows = np.repeat(offsets // row_bytes, counts, axis=1) + row_in_run
    dtype = WORD if np.gcd.reduce([row_bytes, *lows]) % WORD.itemsize == 0 else torch.uint8
    source, target = (
        memory[low:high].view(dtype).view(-1, row_bytes // dtype.itemsize)
        for memory, low, high in zip((source, target), lows.tolist(), highs.tolist(), strict=True)
    )
    return Gather(source, target, np.ascontiguousarray(rows))
