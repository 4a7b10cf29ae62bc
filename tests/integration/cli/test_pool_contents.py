"""`ascend-kv pool usage` and `clear`, on what engines have written."""

import pytest

from harness.rig.fake_model import layers_of
from harness.rig.stores import serve, store_engine
from harness.serving.engines import free_port
from harness.serving.evidence import fresh_prompt
from harness.serving.pool import PoolServers
from tests.support.store.pool_command import flags_for, invoke, usage_of

B, HEADS = 16, 4
ODD_NAME = "团队/chat v1.*\x1b[2J\n"


@pytest.fixture(scope="module")
def servers():
    with PoolServers("16MB", ["--default_kv_lease_ttl=100"]) as pool:
        yield pool


@pytest.fixture
def pool(servers):
    invoke("clear", "--all", *flags_for(servers))
    return servers


def engine(pool, name, weights_id=None, **settings):
    def configure(config):
        config.model_config.served_model_name = name or config.model_config.model

    options = {"weights_id": weights_id} if weights_id else {}
    return store_engine(pool.config("producer", **options), configure=configure, **settings)


def write(pool, name, weights_id, blocks):
    with engine(pool, name, weights_id) as writer:
        serve(writer, fresh_prompt(blocks * B + 1))
        return writer.config.model_config.model


def test_usage_shows_served_names_and_clear_takes_them(pool):
    write(pool, "chat", "org/v1", 3)
    write(pool, ODD_NAME, "org/v1", 1)
    write(pool, "chat", "v2", 2)
    write(pool, "code", "v3", 1)
    report = usage_of(pool)
    assert report.pop("models") == [
        {"id": "org/v1", "names": ["chat", ODD_NAME], "objects": 4 * HEADS},
        {"id": "v2", "names": ["chat"], "objects": 2 * HEADS},
        {"id": "v3", "names": ["code"], "objects": HEADS},
    ]
    (segment,) = report.pop("segments")
    assert (segment["address"], segment["capacity_bytes"]) == (pool.segments()[0], 16 << 20)
    assert segment["used_bytes"] > 7 * 4 * B * HEADS * 32 * 4
    assert report == {"master": pool.address, "disk": None}
    assert f"model org/v1: 16 objects, served as chat, {ODD_NAME!r}\n" in invoke("usage", *flags_for(pool))

    assert invoke("clear", "cha.", *flags_for(pool)).startswith("Nothing in the pool matches 'cha.'.")
    removed = invoke("clear", "chat", *flags_for(pool))
    assert removed == "Removed 16 objects of model org/v1.\nRemoved 8 objects of model v2.\n"
    assert [model["id"] for model in usage_of(pool)["models"]] == ["v3"]


def test_clearing_all_spares_other_programs_and_a_running_engine_notes_its_name_again(pool):
    client = pool.client()
    assert client.put("other", b"value") == 0
    with engine(pool, "chat", "v1") as writer:
        serve(writer, fresh_prompt(2 * B + 1))
        assert invoke("clear", "--all", *flags_for(pool)) == "Removed 8 objects of all models.\n"
        assert pool.names() == ["other"]
        assert client.is_exist("ascend-kv/names/v1/chat") == 0
        assert invoke("clear", "--all", *flags_for(pool)) == "The pool has no entries to remove.\n"
        serve(writer, fresh_prompt(B + 1))
    assert usage_of(pool)["models"] == [{"id": "v1", "names": ["chat"], "objects": HEADS}]
    assert client.is_exist("ascend-kv/names/v1/chat") == 1


def test_a_name_outlasts_eviction(pool):
    with engine(pool, "early", "v1") as writer:
        serve(writer, fresh_prompt(B + 1))
    first_objects = {name for name in pool.names() if name.startswith("ascend-kv/1/")}
    with engine(pool, "late", "v1", layers=layers_of("full", "full", heads=8, head_size=1024)) as writer:
        while first_objects & set(pool.names()):
            serve(writer, fresh_prompt(4 * B + 1), max_tokens=1)
    assert usage_of(pool)["models"][0]["names"] == ["early", "late"]


def test_only_a_served_name_needs_the_http_port(pool, tmp_path):
    folder = write(pool, None, None, 1)
    write(pool, "chat", "v1", 1)
    wrong_port = "--master", pool.address, "--metrics-port", free_port()
    assert "Pass the master's --metrics-port" in invoke("clear", "chat", *wrong_port)
    assert invoke("clear", "v1", *wrong_port) == "Removed 4 objects of model v1.\n"
    assert invoke("clear", folder, *wrong_port).startswith("Removed 4 objects")
    assert "cannot identify the weights" in invoke("clear", tmp_path, *flags_for(pool))


def test_clear_wants_a_model_or_all(pool):
    write(pool, "chat", "v1", 1)
    for arguments in ((), ("v1", "--all")):
        assert "name a model or pass --all" in invoke("clear", *arguments, *flags_for(pool))
    assert "Nothing in the pool matches ''" in invoke("clear", "", *flags_for(pool))
    assert usage_of(pool)["models"][0]["objects"] == HEADS
