"""Builds the C++ copier. It needs neither CANN nor libtorch: ACL is loaded at run time."""

import os
from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

flags = ["-O3", "-Wall", "-Wextra"]
if os.environ.get("ASCEND_KV_WERROR") == "1":
    flags.append("-Werror")

setup(
    ext_modules=[
        Pybind11Extension(
            "vllm_ascend_kv._native",
            sources=sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            cxx_std=17,
            libraries=["dl"],
            extra_compile_args=flags,
        )
    ]
)
