"""Compiles the emulator's native parts, and other C++ that tests need, on first use."""

import hashlib
import os
import subprocess
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
NATIVE = Path(__file__).with_name("native")
ACL_HEADERS = ROOT / ".venv" / "acl"
CACHE = ROOT / ".venv" / "test-builds"


def compile_cpp(name, *arguments, unkeyed=()):
    """The compiler's output. It is kept until an argument changes, or a file that one names, or a header beside that.

    A change in the arguments `unkeyed` does not count.
    """
    files = [argument for argument in arguments if isinstance(argument, Path)]
    files += sorted({header for file in files for header in file.parent.glob("*.h")})
    flags = [argument for argument in arguments if isinstance(argument, str)]
    digest = hashlib.sha256(b"".join([repr(flags).encode(), *map(Path.read_bytes, files)]))
    output = CACHE / digest.hexdigest()[:16] / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), *arguments, *unkeyed, "-o", partial]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        partial.replace(output)
    return output


def compile_against_acl(name, *arguments):
    assert (ACL_HEADERS / "third_party").exists(), "CANN's headers are missing: run `make setup`"
    flags = ("-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread")
    folders = ("-isystem", ACL_HEADERS, f"-I{ROOT / 'csrc'}", f"-I{NATIVE}")
    headers = hashlib.sha256(b"".join(map(Path.read_bytes, sorted((ROOT / "csrc").glob("*.h")))))
    return compile_cpp(name, *flags, f"-DHEADERS=0x{headers.hexdigest()[:8]}", *arguments, unkeyed=folders)


def acl_library(*flags):
    """CANN's runtime. Once it is loaded, the copier's `dlopen` finds it by its soname."""
    shared = ("-shared", "-fPIC", "-Wl,-soname,libascendcl.so")
    return compile_against_acl("libascendcl.so", *shared, *flags, NATIVE / "libascendcl.cpp")


def hccl_library(*flags):
    """HCCL, which the transport's `dlopen` finds in the same way. It uses the libascendcl that was loaded first."""
    runtime = acl_library(*flags)
    shared = ("-shared", "-fPIC", "-Wl,-soname,libhccl.so", f"-Wl,-rpath,{runtime.parent}")
    return compile_against_acl("libhccl.so", *shared, *flags, NATIVE / "libhccl.cpp", runtime)


def device_library():
    """PyTorch's `npu` device. Environments with the same PyTorch share it."""
    torch = metadata.distribution("torch")
    folder = Path(str(torch.locate_file("torch")))
    libtorch = ("-isystem", folder / "include", f"-L{folder / 'lib'}", "-lc10", "-ltorch_cpu")
    flags = ("-std=c++20", "-O1", "-shared", "-fPIC")
    return compile_cpp(f"device-{torch.version}.so", *flags, NATIVE / "device.cpp", unkeyed=libtorch)
