"""The pool on each chip, against a stand-in with the rules of Mooncake's NPU build and of HIXL."""

import json
from contextlib import contextmanager

import pytest
import torch

from harness.rig.fake_model import layers_of
from harness.rig.stores import serve, store_engine
from harness.serving.evidence import fresh_prompt, handoff_config
from harness.serving.pool import store_config
from tests.support.connectors.multi import multi_config
from tests.support.npu.acl import load_acl
from tests.support.npu.rig import rig_on
from tests.support.store.mooncake_ascend_store import CONTAINER, ascend_host
from tests.support.transport.remote_memory import covers
from vllm_ascend_kv import AscendKVStoreConnector
from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Npu
from vllm_ascend_kv.memory.gather import Gatherer
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.transport.mooncake_engine import shared_engine

pytestmark = pytest.mark.emulated

B = 16
FABRIC, ROCE = {"ASCEND_ENABLE_USE_FABRIC_MEM": "1"}, {"HCCL_INTRA_ROCE_ENABLE": "1"}
NEW_MOONCAKE = CONTAINER._replace(mooncake=(0, 3, 13))


def resources(protocol, store=None):
    sections = {"store": {"comm_resource_config": {"protocol_desc": [store]}}} if store else {}
    return {"ASCEND_GLOBAL_RESOURCE_CONFIG": json.dumps({"comm_resource_config.protocol_desc": [protocol], **sections})}


APART = resources("hccs:device", store="roce:device")


@contextmanager
def engines_on(chip, variables, releases=CONTAINER):
    with ascend_host(chip, variables, releases) as (host, device), rig_on(device):
        yield host


def config(host, **options):
    return store_config(master=host.master, host_size="8MiB", lookup_seconds=20, fetch_seconds=20, **options)


@pytest.mark.parametrize(
    ("chip", "variables", "releases", "link", "shares_engine"),
    [
        pytest.param("A2", ROCE, CONTAINER, "roce", True, id="A2"),
        pytest.param("A2", resources("roce:device"), CONTAINER, "roce", True, id="A2, named protocol"),
        pytest.param("A2", ROCE | FABRIC, CONTAINER, "roce", True, id="A2, with an A3's variable"),
        pytest.param("A3", FABRIC, CONTAINER, "fabric", False, id="A3"),
        pytest.param("A3", {"ASCEND_BUFFER_POOL": "4:8"}, CONTAINER, "relay", True, id="A3, relay"),
        pytest.param("A3", APART, NEW_MOONCAKE, "roce", False, id="A3, pool and hand-off apart"),
        pytest.param(
            "A3", APART | dict.fromkeys(FABRIC, "0"), NEW_MOONCAKE, "roce", False, id="A3, fabric memory set to 0"
        ),
        pytest.param("A5", {"ASCEND_LOCAL_COMM_RES": '{"version":"1.3"}'}, CONTAINER, "ub", True, id="A5, UB"),
        pytest.param("A5", resources("uboe:device"), CONTAINER, "ub", True, id="A5, UBoE"),
    ],
)
def test_a_documented_set_up_shares_blocks(chip, variables, releases, link, shares_engine):
    with (
        engines_on(chip, variables, releases) as host,
        store_engine(config(host, segment_size="1GiB")) as writer,
        store_engine(config(host), tp=2) as reader,
    ):
        assert serve(writer, prompt := fresh_prompt(6 * B + 1)) == (0, 0)
        assert serve(reader, prompt) == (0, 6 * B)
        assert {(client.link, client.shares_engine) for client in host.clients} == {(link, shares_engine)}


@pytest.mark.parametrize(
    ("chip", "variables", "size", "needed"),
    [
        ("A2", {}, "1GiB", "set HCCL_INTRA_ROCE_ENABLE=1"),
        ("A2", FABRIC, "1GiB", "set HCCL_INTRA_ROCE_ENABLE=1"),
        ("A3", {}, "0", "set ASCEND_ENABLE_USE_FABRIC_MEM=1"),
        ("A3", APART, "1GiB", "needs Mooncake 0.3.12"),
        ("A3", FABRIC, "1500MiB", "to 2GiB"),
        ("A3", FABRIC | {"ASCEND_BUFFER_POOL": "4:8"}, "1GiB", "unset ASCEND_BUFFER_POOL"),
        ("A5", {"ASCEND_LOCAL_COMM_RES": ""}, "1GiB", "set ASCEND_LOCAL_COMM_RES="),
    ],
)
def test_a_pool_that_cannot_work_stops_the_start(chip, variables, size, needed):
    with (
        engines_on(chip, variables) as host,
        pytest.raises(OptionError, match=needed),
        store_engine(config(host, segment_size=size)),
    ):
        pass


def test_a_host_tier_alone_needs_no_setting():
    with engines_on("A2", {}), store_engine(store_config(host_size="8MiB")) as engine:
        serve(engine, prompt := fresh_prompt(2 * B + 1))
        assert serve(engine, prompt) == (2 * B, 0)


def test_with_fabric_memory_a_damaged_object_is_a_miss_and_is_written_again():
    with (
        engines_on("A3", FABRIC) as host,
        store_engine(config(host, segment_size="1GiB")) as writer,
        store_engine(config(host)) as reader,
    ):
        serve(writer, prompt := fresh_prompt(4 * B + 1))
        name, good = list(host.objects.items())[-1]
        host.objects[name] = bytes([good[0] ^ 1]) + good[1:]
        assert serve(reader, prompt) == (0, 3 * B)
        assert reader.metric("failures_total", "pool_checksum") == 1
        assert host.objects[name] == good


@pytest.mark.parametrize("order", [1, -1], ids=["store first", "hand-off first"])
def test_fabric_memory_leaves_the_handoff_on_hccs(order):
    with engines_on("A3", FABRIC) as host:
        children = [config(host, segment_size="1GiB"), handoff_config("producer")][::order]
        with store_engine(multi_config(*children)):
            assert [client.link for client in host.clients] == ["fabric"]
            assert shared_engine("127.0.0.1", None).raw.link == "hccs"


@pytest.mark.parametrize("layers", [layers_of("full", "full"), layers_of("mla", "mla")], ids=["GQA", "MLA"])
def test_the_cpu_copies_no_byte_of_a_pool_hit(monkeypatch, layers):
    with (
        engines_on("A2", ROCE) as host,
        store_engine(config(host, segment_size="1GiB"), layers=layers) as writer,
        store_engine(config(host, save=False, restore=False), layers=layers) as reader,
    ):
        serve(writer, prompt := fresh_prompt(4 * B + 1))
        copy, ends = Copier.copy, []

        def note_ends(copier, plans):
            for plan in plans:
                runs = zip(plan.source.tolist(), plan.target.tolist(), strict=True)
                ends.extend(tuple(covers(host.pinned, address, 1) for address in run) for run in runs)
            copy(copier, plans)

        monkeypatch.setattr(Copier, "copy", note_ends)
        assert serve(reader, prompt) == (0, 4 * B)
        assert set(ends) == {(False, True), (True, False)}  # Whether the source and the target are on the host.


def test_a_long_scattered_hit_takes_at_most_a_copy_task_for_each_block():
    settings = {"layers": layers_of(*["full"] * 8), "num_blocks": 80, "max_batched_tokens": 2048}
    with (
        engines_on("A2", ROCE) as host,
        store_engine(config(host, segment_size="1GiB"), **settings) as writer,
        store_engine(config(host, save=False, restore=False), **settings) as reader,
    ):
        serve(writer, prompt := fresh_prompt(40 * B + 1))
        assert serve(reader, prompt) == (0, 40 * B)
        before = load_acl().tasks()
        assert serve(reader, prompt) == (40 * B, 0)
        assert load_acl().tasks() - before <= 40


def test_a_load_whose_gather_finds_no_memory_still_lands(monkeypatch):
    failures = []

    def fail(*_):
        failures.append(torch.OutOfMemoryError())
        raise failures[-1]

    with (
        engines_on("A2", ROCE) as host,
        store_engine(config(host, segment_size="1GiB")) as writer,
        store_engine(config(host)) as reader,
    ):
        serve(writer, prompt := fresh_prompt(12 * B + 1))
        monkeypatch.setattr(Gatherer, "_run", fail)
        assert serve(reader, prompt) == (0, 12 * B)
        assert failures


def test_the_store_allocates_nothing_on_the_device_while_the_cache_is_registered(monkeypatch):
    """Sleep would unmap it, and Mooncake would go on using the pages."""
    register, allocate, is_registering, allocations = AscendKVStoreConnector.register_kv_caches, Npu.allocate, [], []

    def note_registering(*arguments):
        is_registering.append(True)
        register(*arguments)
        is_registering.clear()

    monkeypatch.setattr(AscendKVStoreConnector, "register_kv_caches", note_registering)
    monkeypatch.setattr(Npu, "allocate", lambda *given: allocations.append(any(is_registering)) or allocate(*given))
    with engines_on("A2", ROCE) as host, store_engine(config(host, segment_size="1GiB")):
        assert set(allocations) == {False}
