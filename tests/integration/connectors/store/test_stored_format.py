"""format_1*.json hold objects as the release that brought their kind wrote them.

Later releases must read them; never rewrite them.
"""

import base64
import json
from functools import partial
from pathlib import Path

import pytest
import xxhash
from vllm.config import LoRAConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from harness.rig.fake_model import layers_of
from harness.rig.stores import serve, store_engine
from harness.serving.pool import PoolServers
from tests.support.models.adapters import write_adapter
from tests.support.store import frozen_kinds
from vllm_ascend_kv.connectors import layers
from vllm_ascend_kv.connectors.identity import fingerprint

PROMPT = list(range(1000, 1033))
LAYERS = layers_of("full", "full", heads=2, head_size=4)


def stored_objects(name="format_1.json"):
    stored = json.loads(Path(__file__).with_name(name).read_text())
    return {name: base64.b64decode(value) for name, value in stored.items()}


@pytest.mark.both_vllms
def test_objects_of_the_first_release_still_hit():
    with PoolServers("16MB") as pool, store_engine(pool.config(weights_id="fixture"), layers=LAYERS, tp=2) as engine:
        client = pool.client()
        for name, value in stored_objects().items():
            assert client.put(name, value) == 0
        assert serve(engine, PROMPT, cache_salt="fixture") == (0, 32)


@pytest.mark.both_vllms
def test_the_first_releases_objects_for_adapters_and_common_settings_still_hit(tmp_path):
    def configure(config):
        config.additional_config = {"enable_mlapo": False, "weight_nz_mode": 2}
        config.lora_config = LoRAConfig(max_loras=2, lora_dtype=config.model_config.dtype)

    with PoolServers("16MB") as pool:
        client = pool.client()
        for name, value in stored_objects("format_1_adapter.json").items():
            assert client.put(name, value) == 0
        with store_engine(pool.config(weights_id="fixture"), layers=LAYERS, configure=configure) as engine:
            assert serve(engine, PROMPT, lora_request=LoRARequest("tuned", 1, write_adapter(tmp_path, 2))) == (0, 0)
            assert serve(engine, PROMPT, lora_request=LoRARequest("tuned", 1, write_adapter(tmp_path, 1))) == (0, 32)
            assert serve(engine, PROMPT) == (0, 32)


@pytest.mark.both_vllms
def test_media_under_the_first_releases_keys_still_hit_and_new_ones_only_with_the_same_processor(monkeypatch):
    def engine(pool, **processor):
        """Without a processor's settings, an image has vLLM's own name, as in the first release."""
        monkeypatch.setattr(fingerprint, "processor_settings", lambda _: processor)
        return store_engine(pool.config(), configure=take_images)

    def take_images(config):
        config.model_config.multimodal_config = MultiModalConfig()

    def pooled(engine, name):
        image = MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset=20, length=6))
        return sum(serve(engine, list(range(1000, 1049)), mm_features=[image]))

    monkeypatch.setattr("vllm.v1.request.Request.has_encoder_inputs", False)  # The fake model has no encoder.
    with PoolServers("16MB") as pool, engine(pool) as old, engine(pool, mean="0.5") as new:
        assert (pooled(old, "cat"), pooled(new, "cat"), pooled(new, "dog")) == (0, 48, 16)
        with engine(pool, mean="0.5") as alike, engine(pool, mean="0.4") as other:
            assert (pooled(alike, "dog"), pooled(other, "dog")) == (48, 16)


@pytest.mark.both_vllms
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("format_1_states.json", partial(frozen_kinds.hybrid, tp=1, block_size=32)),
        ("format_1_states.json", partial(frozen_kinds.hybrid, tp=2, block_size=16, drafts=2)),
        ("format_1_token_shards.json", partial(frozen_kinds.token_by_token, tp=4)),
    ],
)
def test_snapshots_pages_and_token_shards_still_hit(monkeypatch, name, engine):
    monkeypatch.setattr(layers, "_kernel_variant", lambda: "of fixture")
    with PoolServers("16MB") as pool, engine(pool.config(weights_id="fixture")) as reader:
        client = pool.client()
        for key, value in stored_objects(name).items():
            assert client.put(key, value) == 0
        assert serve(reader, PROMPT) == (0, 32)


def test_an_object_ends_with_the_documented_checksum():
    objects = stored_objects()
    assert len(objects) == 2 * 2
    for name, value in objects.items():
        assert len(value) == 2 * 2 * 16 * 4 * 2 + 8
        assert value[-8:] == xxhash.xxh3_64_intdigest(name.encode() + value[:-8]).to_bytes(8, "big")
