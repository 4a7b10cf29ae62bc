"""The peers' published wheels. Each is unpacked into a folder of its own, and never installed."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

CACHE = Path(__file__).parents[2] / ".venv" / "peers"


class Wheels(NamedTuple):
    """A peer's packages, unpacked without their dependencies into a folder of their own."""

    requirements: tuple[str, ...]
    pip_options: tuple[str, ...] = ()

    @property
    def folder(self):
        return CACHE / self.requirements[0].replace("==", "-")

    def fetch(self):
        if self.folder.exists():
            return
        unfinished = CACHE / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, f"--target={unfinished}", *self.pip_options, *self.requirements], check=True)
        unfinished.rename(self.folder)


NIXL = Wheels(("nixl==1.5.2", "nixl-cu13==1.5.2"))
# Only its Python files are used, so any of its builds will do.
VLLM_ASCEND = Wheels(
    ("vllm-ascend==0.35.0rc1",), ("--python-version=3.12", "--platform=manylinux_2_34_x86_64", "--no-compile")
)
