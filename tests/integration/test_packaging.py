import subprocess
import sys
import zipfile

import pytest

from tests.emulator.build import ROOT

BUILD = "import sys; from setuptools import build_meta; print(getattr(build_meta, sys.argv[1])(sys.argv[2]))"
COPY = """
import numpy as np
from vllm_ascend_kv import _native
from vllm_ascend_kv.memory.plan import Plan, Region
data = np.arange(8, dtype=np.uint8)
_native.PlanRunner([Region(data.ctypes.data, 8)]).copy([Plan.of([data.ctypes.data], [data.ctypes.data + 4], [4])])
print(_native.__file__, data.tolist())
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.mark.full
def test_a_wheel_built_from_the_sdist_copies_and_links_neither_cann_nor_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_KV_WERROR", "1")
    sdist = run(sys.executable, "-c", BUILD, "build_sdist", tmp_path, cwd=ROOT).splitlines()[-1]
    run("tar", "xf", sdist, cwd=tmp_path)
    source = tmp_path / sdist.removesuffix(".tar.gz")
    wheel = run(sys.executable, "-c", BUILD, "build_wheel", tmp_path, cwd=source).splitlines()[-1]
    zipfile.ZipFile(tmp_path / wheel).extractall(site := tmp_path / "site")

    (extension,) = site.glob("vllm_ascend_kv/_native*.so")
    assert run(sys.executable, "-c", COPY, cwd=site) == f"{extension} [0, 1, 2, 3, 0, 1, 2, 3]"
    for module in ("_native", "_hccl"):
        (extension,) = site.glob(f"vllm_ascend_kv/{module}*.so")
        libraries = [line.split()[0] for line in run("ldd", extension, cwd=site).splitlines()]
        assert not [name for name in libraries if "torch" in name or "ascend" in name or "hccl" in name]
        assert (site / "vllm_ascend_kv" / f"{module}.pyi").exists()
