"""Runs scattered copies within an NPU as PyTorch row gathers. csrc/gather.cpp finds them in a plan.

Packing a staging slot is one `index_select` for each tensor, and unpacking it one `index_copy_`. All layers of a
request use the same rows, so an index is uploaded once and then found by its pattern.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm_ascend_kv import _native
from vllm_ascend_kv.memory.device import Npu
from vllm_ascend_kv.memory.plan import Region

if TYPE_CHECKING:
    from vllm_ascend_kv._native import Matrix

CHUNK_BYTES = 16 << 20  # Bounds the temporary of a gather that is scattered on both sides.
MAX_CACHED_ROWS = 1 << 20  # 8 MiB of indices on the device.
MAX_CACHED_PATTERNS = 256
WORD = torch.int32  # Moved bit for bit, and faster than single bytes.


class Gatherer:
    """Gathers within the whole allocations behind some tensors. Any number of threads may use it at once."""

    def __init__(self, npu: Npu, tensors: Iterable[torch.Tensor]) -> None:
        self._npu = npu
        by_start = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if tensor.numel()}
        self._bytes = [_whole_allocation(by_start[start]) for start in sorted(by_start)]
        self._words = [memory[: len(memory) - len(memory) % WORD.itemsize].view(WORD) for memory in self._bytes]
        self.allocations = [Region(memory.data_ptr(), len(memory), on_device=True) for memory in self._bytes]
        self._indices: OrderedDict[bytes, torch.Tensor] = OrderedDict()  # By pattern, the least recently used first.
        self._cached_rows = 0
        self._lock = threading.Lock()

    def run(self, gathers: Sequence[tuple["Matrix", "Matrix", int]]) -> None:
        """Return when the bytes have landed."""
        try:
            self._run(gathers)
        except Exception:
            with self._lock:  # An upload may have failed, and left rubbish under a pattern.
                self._indices.clear()
                self._cached_rows = 0
            raise

    def _run(self, gathers: Sequence[tuple["Matrix", "Matrix", int]]) -> None:
        # A cache that was allocated in inference mode can only be written in it.
        with torch.inference_mode(), self._npu.side_stream():
            indices = self._indices_for({side[3] for gather in gathers for side in gather[:2] if side[3]})
            for source, target, row_bytes in gathers:
                in_words = not (source[1] | target[1] | row_bytes) % WORD.itemsize
                _gather(
                    self._view(source, row_bytes, in_words),
                    indices.get(source[3]),
                    self._view(target, row_bytes, in_words),
                    indices.get(target[3]),
                )

    def _view(self, matrix: "Matrix", row_bytes: int, in_words: bool) -> torch.Tensor:
        allocation, offset, height, _ = matrix
        memory, item = (self._words[allocation], WORD.itemsize) if in_words else (self._bytes[allocation], 1)
        return memory.as_strided((height, row_bytes // item), (row_bytes // item, 1), offset // item)

    def _indices_for(self, patterns: set[bytes]) -> dict[bytes, torch.Tensor]:
        """Each pattern's rows on the device. Those that are new go up in one copy, which the host does not wait for."""
        with self._lock:
            if new := {pattern: _native.rows_of(pattern) for pattern in patterns if pattern not in self._indices}:
                rows = torch.from_numpy(np.concatenate(list(new.values()))).pin_memory()
                uploaded = rows.to(self._npu.torch_device, non_blocking=True)
                self._indices.update(zip(new, uploaded.split([len(each) for each in new.values()]), strict=True))
                self._cached_rows += len(rows)
            for pattern in patterns:
                self._indices.move_to_end(pattern)
            found = {pattern: self._indices[pattern] for pattern in patterns}
            while self._cached_rows > MAX_CACHED_ROWS or len(self._indices) > MAX_CACHED_PATTERNS:
                self._cached_rows -= len(self._indices.popitem(last=False)[1])
            return found


def _whole_allocation(tensor: torch.Tensor) -> torch.Tensor:
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((elements,), (1,), 0).view(torch.uint8)


def _gather(
    source: torch.Tensor, source_rows: torch.Tensor | None, target: torch.Tensor, target_rows: torch.Tensor | None
) -> None:
    """A side without an index takes part with all its rows."""
    if source_rows is None and target_rows is None:
        target.copy_(source)
    elif target_rows is None:
        torch.index_select(source, 0, source_rows, out=target)
    elif source_rows is None:
        target.index_copy_(0, target_rows, source)
    else:
        step = max(1, CHUNK_BYTES // (source.shape[1] * source.element_size()))
        for sources, targets in zip(source_rows.split(step), target_rows.split(step), strict=True):
            target.index_copy_(0, targets, source.index_select(0, sources))
