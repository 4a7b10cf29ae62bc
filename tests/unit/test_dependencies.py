"""Every package that we import is declared in pyproject.toml."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"vllm_ascend_kv", "harness", "benchmarks"}
PART_OF_ASCEND = {"llm_datadist", "torch_npu", "vllm_ascend"}  # From the vendor's installation; no extra has them.
DISTRIBUTIONS = {"zmq": "pyzmq", "mooncake": "mooncake_transfer_engine_npu"}


def names_of(requirements):
    return {re.match(r"[\w.-]+", requirement)[0].lower().replace("-", "_") for requirement in requirements}


def imported_by(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, level=0):
                yield module
            case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(value=module)]):
                yield module


def undeclared(source, extras=()):
    requirements = [*PROJECT["dependencies"], *(r for name in extras for r in PROJECT["optional-dependencies"][name])]
    packages = {module.partition(".")[0] for module in imported_by(source)}
    packages -= {*sys.stdlib_module_names, *OURS, *PART_OF_ASCEND, "tests"}  # import-linter says who may import those.
    return {name for name in packages if DISTRIBUTIONS.get(name, name.lower()) not in names_of(requirements)}


@pytest.mark.parametrize("folder", sorted(OURS))
def test_every_import_is_declared(folder):
    extras = ["ascend", "cpu", "modelscope", *(["benchmarks"] if folder != "vllm_ascend_kv" else [])]
    found = {str(path): undeclared(path.read_text(), extras) for path in (ROOT / folder).rglob("*.py")}
    assert found
    assert not {path: names for path, names in found.items() if names}


def test_an_undeclared_import_is_found_wherever_it_stands():
    source = "import os, zmq, one.part\ndef f():\n    from two import x\n    importlib.import_module('three.part')"
    assert undeclared(source) == {"one", "two", "three"}


def test_a_plain_install_leaves_a_containers_builds_alone():
    assert not [name for name in names_of(PROJECT["dependencies"]) if name.startswith(("vllm", "torch", "mooncake"))]
