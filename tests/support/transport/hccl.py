"""Loads the stand-in for libhccl, which is tests/emulator/native/libhccl.cpp."""

import ctypes
from functools import cache

from tests.emulator.build import hccl_library


@cache
def load_hccl():
    """From then on, the transport finds it by its soname."""
    return ctypes.CDLL(str(hccl_library()))
