"""Builds the C++ copier and the calls into HCCL. They need neither CANN nor libtorch: CANN is loaded at run time."""

import os
from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

flags = ["-O3", "-Wall", "-Wextra"]
if os.environ.get("ASCEND_KV_WERROR") == "1":
    flags.append("-Werror")

hccl = set(glob("csrc/hccl*.cpp"))
sources = {"_native": set(glob("csrc/*.cpp")) - hccl, "_hccl": {"csrc/acl_api.cpp", *hccl}}

setup(
    ext_modules=[
        Pybind11Extension(
            f"vllm_ascend_kv.{name}",
            sources=sorted(files),
            depends=sorted(glob("csrc/*.h")),
            cxx_std=17,
            libraries=["dl"],
            extra_compile_args=flags,
        )
        for name, files in sources.items()
    ]
)
