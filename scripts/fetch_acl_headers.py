"""Unpack the ACL headers from the torch-npu wheel, for the tests that compile against them.

Usage: python scripts/fetch_acl_headers.py FOLDER

The headers are Huawei's and are not part of this project. The package itself builds without them.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

REQUIREMENT = "torch-npu==2.13.0"
INCLUDE = "torch_npu/include/"
# Headers are the same in every wheel, so ask for one that exists, whatever this machine is.
WHEEL = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_x86_64"]


def main(folder: str) -> None:
    target = Path(folder, "acl")
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", *WHEEL, "--dest", scratch, REQUIREMENT]
        if subprocess.run(download, check=False).returncode:
            sys.exit(f"could not download {REQUIREMENT}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(INCLUDE + "acl/")])
        Path(scratch, INCLUDE, "acl").rename(target)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
