"""The rules of the real device, and the record of those that were broken. Both are shared with libascendcl."""

import ctypes
import os
import sys
import threading

# These are known to work on the real device, which is more lenient than its documents, so the rules spare them.
_VENDORS = ("vllm", "vllm_ascend", "torch", "triton", "transformers")

acl = ctypes.CDLL(os.environ["NPU_EMULATOR_ACL"])


def violate(rule):
    """Raises. The record remains even if the caller swallows the error."""
    frame = sys._getframe()
    while (package := frame.f_globals["__name__"].partition(".")[0]) in ("torch_npu", "contextlib") and frame.f_back:
        frame = frame.f_back
    if package not in _VENDORS:
        acl.standInViolate(f"{rule} (thread {threading.current_thread().name})".encode())
        raise RuntimeError(rule)


def require_device(call):
    if acl.aclrtGetDevice(ctypes.byref(ctypes.c_int32())):
        violate(f"{call}: this thread has set no device")
