"""Install a vllm-ascend wheel, unmodified, into a folder of its own, for the tests that run it on the emulated NPU.

Usage: python scripts/install_vllm_ascend.py FOLDER VERSION

The folder is no part of any environment: the tests put it on the path. Run this with a Python that has uv.
"""

import subprocess
import sys

# vllm-ascend imports these, and the environments of `install_vllm.py` lack them.
IMPORTED = ("torchvision==0.28.0", "scipy")
# The wheel's compiled parts are never loaded, so ask for one that exists, whatever this machine is.
ANY_WHEEL = ("--python-version=3.12", "--python-platform=x86_64-manylinux_2_34")


def install(folder: str, *arguments: str) -> None:
    # Where PYTHONDONTWRITEBYTECODE is set, every engine would otherwise compile the package anew.
    options = ["--quiet", "--compile-bytecode", "--no-deps", "--only-binary=:all:", "--python", sys.executable]
    command = [sys.executable, "-m", "uv", "pip", "install", *options, "--target", folder, *arguments]
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"could not install {arguments[-1]}")


def main(folder: str, version: str) -> None:
    install(folder, *ANY_WHEEL, f"vllm-ascend=={version}")
    install(folder, *IMPORTED)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
