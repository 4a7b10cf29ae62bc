"""The environment of a process that runs on the emulated NPU, with the vllm-ascend that matches this Python's vLLM.

In a shell: eval "$(.venv/bin/python -m tests.emulator.environment)"
"""

import os
import shlex
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from tests.emulator.build import ROOT, acl_library, device_library

RELEASE = ".".join(metadata.version("vllm").split(".")[:2])
FOLDERS = (str(Path(__file__).with_name("site")), str(ROOT / ".venv" / f"ascend-{RELEASE}"))


@cache
def variables():
    assert Path(FOLDERS[1]).exists(), f"vllm-ascend {RELEASE} is missing: run `make setup`"
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, (*FOLDERS, os.environ.get("PYTHONPATH")))),
        "NPU_EMULATOR_DEVICE": str(device_library()),
        "NPU_EMULATOR_ACL": str(acl_library()),
        "ASCEND_KV_CPU": "",  # vLLM allows one platform.
        "TORCHDYNAMO_DISABLE": "1",  # Inductor has no back end for this device.
        "VLLM_DISABLE_COMPILE_CACHE": "1",  # Its key does not cover the emulator's operators.
        "VLLM_USE_AOT_COMPILE": "0",
        # Some of vllm-ascend 0.23's operators return their input. PyTorch warns of that, but raises if CI is set.
        "TORCHINDUCTOR_ERROR_ON_CUSTOM_OP_ALIASING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # Saves importing everything again in each process.
        "MC_FORCE_TCP": "1",  # Mooncake's CPU build then serves the "ascend" protocol over TCP.
        "HCCL_INTRA_ROCE_ENABLE": "1",  # Without it an A2 cannot reach a pool.
        "VLLM_CACHE_ROOT": os.path.join(sys.prefix, "vllm-ascend-cache"),
    }


def activate():
    """Put this process, and those that it starts, on the emulated NPU."""
    assert "torch" not in sys.modules, "PyTorch looks for its devices when it is imported"
    os.environ.update(variables())
    sys.path[:0] = FOLDERS


if __name__ == "__main__":
    for name, value in variables().items():
        print(f"export {name}={shlex.quote(value)}")
