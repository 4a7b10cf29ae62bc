"""A release that brings a new field fails here until `identity/settings.py` says whether it decides the KV."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
import vllm.config
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.v1.engine import EngineCoreRequest

from tests.emulator import environment as emulator
from vllm_ascend_kv.identity.settings import TABLES, Effect, deciding

pytestmark = pytest.mark.both_vllms
CLASSES = [
    *(getattr(vllm.config, f"{name}Config") for name in ("Model", "MultiModal", "Cache", "LoRA", "Speculative")),
    *(vllm.config.AttentionConfig, EngineCoreRequest, MultiModalFeatureSpec, LoRARequest, PEFTHelper),
]
# The ways in which vllm-ascend reads a key of `additional_config` that need not be a field of `AscendConfig`.
_READS_A_KEY = re.compile(
    r"""additional_config(?:\ or\ \{\}\))?(?:\.get\(|\.setdefault\(|\[|,)\s*"(\w+)"
    | "(\w+)"\ (?:not\ )?in\ \(?(?:\w+\.)*additional_config""",
    re.VERBOSE,
)


def unclassed(table, names):
    classed = [name for fields in TABLES[table] for name in fields.defaults]
    assert len(classed) == len(set(classed)), "a field is in two classes"
    return {name for name in names if not name.startswith("_")} - set(classed)


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_every_field_of_vllm_is_classed(cls):
    names = getattr(cls, "__struct_fields__", None) or [field.name for field in dataclasses.fields(cls)]
    assert unclassed(cls.__name__, [*names, "a_new_field"]) == {"a_new_field"}


def test_every_key_of_vllm_ascend_is_classed():
    """From its source, since it imports only on an NPU or the emulator."""
    package = Path(emulator.FOLDERS[1], "vllm_ascend")
    if not package.exists():
        pytest.skip("vllm-ascend is not installed")
    keys = {"".join(key) for path in package.rglob("*.py") for key in _READS_A_KEY.findall(path.read_text())}
    module = ast.parse((package / "ascend_config.py").read_text())
    config = next(node for node in module.body if getattr(node, "name", "") == "AscendConfig")
    keys |= {node.target.id for node in config.body if isinstance(node, ast.AnnAssign)}
    assert {"enable_kv_nz", "enable_mlapo"} <= keys
    assert not unclassed("additional_config", keys)


@pytest.mark.parametrize("name", ["MultiModal", "Attention"])
def test_no_default_enters_an_identity(name):
    """Or a release that changes a default would change pool keys."""
    defaults = vars(getattr(vllm.config, f"{name}Config")())
    assert not deciding(f"{name}Config", Effect.ALL, defaults) | deciding(f"{name}Config", Effect.MEDIA, defaults)
