"""vLLM's kernel that zeroes new blocks. Triton's interpreter takes seconds over the many that a V4 prompt needs."""

import ctypes
from importlib import metadata

from torch_npu import absent, streams

_WORD = 4


class _Kernel:
    """It is launched as Triton's kernels are, with a grid that it does not need."""

    def __getitem__(self, grid):
        return self._run

    @staticmethod
    def _run(addresses, strides, sizes, blocks, BLOCK_SIZE):
        streams.current().land()
        blocks = blocks.tolist()
        for address, stride, size in zip(addresses.tolist(), strides.tolist(), sizes.tolist(), strict=True):
            for block in blocks:
                ctypes.memset(address + block * stride * _WORD, 0, size * _WORD)


if not metadata.version("vllm").startswith("0.23."):  # Its kernel takes other arguments, and V4 does not use it.
    absent.REPLACED["vllm.v1.worker.utils"] = {"_zero_kv_blocks_kernel": _Kernel()}
