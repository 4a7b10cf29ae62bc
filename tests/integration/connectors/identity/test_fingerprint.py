"""Engines whose settings give one prompt different KV have different fingerprints, and others the same."""

import copy
from pathlib import Path

import pytest

from harness.rig.engine import RequestStatus, RigEngine, run
from harness.rig.handoffs import assert_hands_off, both_at_once
from harness.serving.evidence import handoff_config
from harness.serving.models import model_path
from vllm_ascend_kv.options.parsing import OptionError

pytestmark = pytest.mark.both_vllms
LONG_ROPE = {"rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 4096}}
TUNED = {"attn_temperature_tuning": True}


def engine(role, text_config=None, **fields):
    def configure(config):
        model = config.model_config
        model.hf_text_config = copy.copy(model.hf_text_config)
        vars(model.hf_text_config).update(text_config or {})
        config.additional_config = fields.pop("additional_config", {})
        vars(model).update(fields)

    return RigEngine(handoff_config(role), configure=configure)


@pytest.mark.parametrize(
    ("text_config", "on_p", "on_d", "refused"),
    [
        ({}, {"max_model_len": 4096}, {"max_model_len": 65536}, False),
        (LONG_ROPE, {"max_model_len": 4096}, {"max_model_len": 4097}, True),
        (LONG_ROPE, {"max_model_len": 8192}, {"max_model_len": 4097}, False),
        (TUNED, {"max_model_len": 65536}, {"max_model_len": 32768}, True),
        (TUNED, {"max_model_len": 4096}, {"max_model_len": 32768}, False),
        (TUNED, {"override_generation_config": TUNED}, {}, True),
        ({}, {"hf_config_path": "other/config"}, {}, True),
        ({}, {"code_revision": "other"}, {}, True),
        ({}, {"additional_config": {"fp8_mode": "native"}}, {}, True),
        ({}, {"additional_config": {"fp8_mode": "mxfp8", "weight_nz_mode": 2}, "enforce_eager": True}, {}, False),
    ],
)
def test_settings_that_change_the_kv_are_refused(text_config, on_p, on_d, refused):
    with engine("producer", text_config, **on_p) as p, engine("consumer", text_config, **on_d) as d:
        _, request = both_at_once(p, d, list(range(100, 140)))
        run(p, d)
        assert d.metric("failures_total", "incompatible") == refused
        assert (request.status == RequestStatus.FINISHED_ERROR) == refused


def test_a_config_in_another_folder_is_known_by_its_content(tmp_path):
    (tmp_path / "config.json").write_bytes(Path(model_path("gqa"), "config.json").read_bytes())
    with (
        engine("producer", hf_config_path=model_path("gqa")) as p,
        engine("consumer", hf_config_path=str(tmp_path)) as d,
    ):
        assert_hands_off(p, d, list(range(100, 140)))


def test_overrides_by_a_function_need_a_name():
    with pytest.raises(OptionError, match=r"hf_overrides is a function.*weights_id"):
        engine("producer", hf_overrides=lambda config: config)
