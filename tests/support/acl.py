"""Builds and drives the stand-in libascendcl of tests/ascend/."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests" / "ascend"
HEADERS = ROOT / ".venv" / "acl"
COPY_CALLS = ("aclrtMemcpyAsync", "aclrtMemcpy2dAsync", "aclrtMemcpyBatchAsync")


def compile_cpp(name, *arguments):
    """The compiler's output, which is kept in build/ until a source or an argument changes."""
    if not (HEADERS / "acl").exists():
        pytest.fail("The ACL headers are missing: run `python scripts/fetch_acl_headers.py .venv/acl`")
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread"]
    command += ["-isystem", str(HEADERS), f"-I{ROOT / 'csrc'}", *map(str, arguments)]
    sources = [path.read_text() for folder in (ROOT / "csrc", SOURCES) for path in sorted(folder.iterdir())]
    output = ROOT / "build" / "tests" / hashlib.sha256(repr((command, sources)).encode()).hexdigest()[:16] / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_suffix(f".{os.getpid()}")
        result = subprocess.run([*command, "-o", partial], capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        partial.replace(output)
    return output


def build_library(*flags):
    return compile_cpp("libascendcl.so", "-shared", "-fPIC", *flags, SOURCES / "libascendcl.cpp")


class Acl:
    def __init__(self, path):
        self.path = path
        self.library = ctypes.CDLL(str(path))
        self.library.standInViolations.restype = ctypes.c_char_p

    def calls(self, *names):
        return sum(self.library.standInCalls(name.encode()) for name in names)

    def fail(self, call, code, after=0):
        self.library.standInFail(call.encode(), after, code)

    def queued(self):
        return self.library.standInQueued()

    def take_violations(self):
        return self.library.standInViolations().decode().splitlines()


@cache
def load_acl(old_cann=False):
    """An old CANN has neither batched nor 2D copies."""
    return Acl(build_library("-DOLD_CANN") if old_cann else build_library())
