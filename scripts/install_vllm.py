"""Install vLLM's own wheel and CPU PyTorch into a virtual environment, without the GPU stack.

Usage: python scripts/install_vllm.py VENV VERSION [REQUIREMENT ...]

This takes 3 GB where a plain install takes 9 GB. Run it with a Python that has pip and uv.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

TORCH = "2.13.0"
GPU_ONLY = re.compile(
    r"torch|nvidia-|flashinfer|tilelang|apache-tvm-ffi|quack|tokenspeed|humming"
    r"|pynvvideocodec|fastsafetensors|instanttensor",
    re.IGNORECASE,
)


def succeeds(*arguments: str) -> bool:
    return subprocess.run([sys.executable, "-m", *arguments], check=False).returncode == 0


def install(python: Path, *arguments: str) -> None:
    # Where PYTHONDONTWRITEBYTECODE is set, every engine would otherwise compile vLLM anew.
    if not succeeds("uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", str(python), *arguments):
        sys.exit(f"could not install {' '.join(arguments[:3])} ...")


def install_torch(python: Path) -> None:
    """Take the CPU build from pip's own sources if they have it, otherwise from PyTorch's."""
    with tempfile.TemporaryDirectory() as folder:
        if succeeds("pip", "download", "-qqq", "--no-deps", "--dest", folder, f"torch=={TORCH}+cpu"):
            install(python, str(next(Path(folder).iterdir())))
        else:
            install(python, "--torch-backend=cpu", f"torch=={TORCH}")


def vllm_requirements(python: Path) -> list[str]:
    listing = "from importlib.metadata import requires; print(*requires('vllm'), sep='\\n')"
    lines = subprocess.check_output([python, "-c", listing], text=True).splitlines()
    return [line for line in lines if "extra ==" not in line and not GPU_ONLY.match(line)]


def main(venv: str, version: str, *extra: str) -> None:
    python = Path(venv, "bin", "python")
    if not python.exists() and not succeeds("uv", "venv", "--quiet", "--python", sys.executable, venv):
        sys.exit(f"could not create {venv}")
    install_torch(python)
    install(python, "--no-deps", f"vllm=={version}")
    install(python, *vllm_requirements(python), *extra)


if __name__ == "__main__":
    main(*sys.argv[1:])
