"""Drives the emulator's libascendcl."""

import ctypes
from functools import cache

from tests.emulator.build import acl_library

COPY_CALLS = ("aclrtMemcpyAsync", "aclrtMemcpy2dAsync", "aclrtMemcpyBatchAsync")


class Acl:
    """The tests' handle on the stand-in for libascendcl."""

    def __init__(self, path):
        self.path = path
        self.library = ctypes.CDLL(str(path))
        self.library.standInViolations.restype = ctypes.c_char_p

    def calls(self, *names):
        return sum(self.library.standInCalls(name.encode()) for name in names)

    def tasks(self):
        return self.library.standInTasks()

    def fail(self, call, code, after=0):
        self.library.standInFail(call.encode(), after, code)

    def queued(self):
        return self.library.standInQueued()

    def take_violations(self):
        return self.library.standInViolations().decode().splitlines()


@cache
def load_acl(old_cann=False):
    """An old CANN has neither batched nor 2D copies."""
    return Acl(acl_library("-DOLD_CANN") if old_cann else acl_library())
