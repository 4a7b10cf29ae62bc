"""Memory pools, and the mapping of memory behind vllm-ascend's sleep mode.

Memory that is asleep keeps its addresses, but touching it is a segmentation fault. It wakes up full of NaNs.
"""

import contextlib
import ctypes
import mmap

import torch

from torch_npu import absent

_MAP_FIXED, _PROT_NONE = 0x10, 0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_library = torch.library.Library("npu_emulator", "FRAGMENT")
_in_use = []
_on_malloc = None


class NPUPluggableAllocator:
    """There is only vllm-ascend's, so the library and the functions that it names do not matter."""

    def __init__(self, library, malloc, free):
        self._allocator = self


class MemPool:
    """Each tensor has a segment of its own, which is never used again."""

    def __init__(self, allocator):
        self.sizes = {}

    def snapshot(self):
        return [self._segment(address, size) for address, size in self.sizes.items()]

    @staticmethod
    def _segment(address, size):
        is_free = torch.ops.npu_emulator.was_freed(address)
        block = {"address": address, "state": "inactive" if is_free else "active_allocated"}
        return {"address": address, "total_size": size, "allocated_size": 0 if is_free else size, "blocks": [block]}


@contextlib.contextmanager
def use_mem_pool(pool):
    _in_use.append(pool)
    torch.ops.npu_emulator.use_pool(True)
    try:
        yield
    finally:
        _in_use.pop()
        torch.ops.npu_emulator.use_pool(bool(_in_use))


def _map(address, size, access=mmap.PROT_READ | mmap.PROT_WRITE):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (_MAP_FIXED if address else 0)
    if (address := _libc.mmap(address, size, access, flags, -1, 0)) == -1:
        raise OSError(ctypes.get_errno(), "the emulated NPU could not map memory")
    return address


def _pool_malloc(size):
    address = _map(None, size)
    _in_use[-1].sizes[address] = size
    _on_malloc((0, size, address, 0))  # The device, and last the physical memory's handle.
    return address


def init_module(on_malloc, on_free):
    """PyTorch keeps a pool's free segments, so only the pool's owner ever frees one."""
    global _on_malloc
    _on_malloc = on_malloc


def python_create_and_map(device, size, address, handle):
    ctypes.memset(_map(address, size), 0xFF, size)


def python_unmap_and_release(device, size, address, handle):
    _map(address, size, _PROT_NONE)


def _memcpy(target, capacity, source, size, kind):
    ctypes.memmove(target, source, size)
    return 0


def install():
    _library.define("pool_malloc(int size) -> int")
    _library.impl("pool_malloc", _pool_malloc, "CompositeExplicitAutograd")
    for function in (init_module, python_create_and_map, python_unmap_and_release):
        absent.WORKING[f"vllm_ascend.vllm_ascend_C.{function.__name__}"] = function
    absent.WORKING["acl.rt.memcpy"] = _memcpy
