"""format_1.json holds objects as the first release wrote them. Every later release must read it; never rewrite it."""

import base64
import json
from pathlib import Path

import pytest
import xxhash

from tests.support.fake_model import layers_of
from tests.support.pool import PoolServers
from tests.support.stores import serve, store_engine

PROMPT = list(range(1000, 1033))
LAYERS = layers_of("full", "full", heads=2, head_size=4)


def stored_objects():
    stored = json.loads(Path(__file__).with_name("format_1.json").read_text())
    return {name: base64.b64decode(value) for name, value in stored.items()}


@pytest.mark.both_vllms
def test_objects_of_the_first_release_still_hit():
    with PoolServers("16MB") as pool, store_engine(pool.config(weights_id="fixture"), layers=LAYERS, tp=2) as engine:
        client = pool.client()
        for name, value in stored_objects().items():
            assert client.put(name, value) == 0
        assert serve(engine, PROMPT, cache_salt="fixture") == (0, 32)


def test_an_object_ends_with_the_documented_checksum():
    objects = stored_objects()
    assert len(objects) == 2 * 2
    for name, value in objects.items():
        assert len(value) == 2 * 2 * 16 * 4 * 2 + 8
        assert value[-8:] == xxhash.xxh3_64_intdigest(name.encode() + value[:-8]).to_bytes(8, "big")
