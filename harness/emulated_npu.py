"""The benchmarks' one way to the emulated NPU, which lives with the tests."""

import ctypes
import os

from tests.emulator import build, environment

RELEASE = environment.RELEASE


def activate(acl_front):
    """Put this process on the emulated NPU, with the C++ file `acl_front` before its ACL. Returns that library.

    The file's functions take the place of the emulator's, which it can reach through `dlsym(RTLD_NEXT, ...)`.
    """
    behind = build.acl_library("-Wl,-soname,libascendcl-emulated.so")
    linking = ("-O2", "-shared", "-fPIC", "-Wl,-soname,libascendcl.so", "-Wl,--no-as-needed")
    front = build.compile_against_acl("libascendcl.so", *linking, acl_front, behind, "-ldl")
    environment.activate()
    os.environ["NPU_EMULATOR_ACL"] = str(front)
    ctypes.CDLL(str(behind))  # Once it is loaded, its soname finds it.
    return ctypes.CDLL(str(front))
