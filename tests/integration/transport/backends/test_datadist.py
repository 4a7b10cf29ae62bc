import sys
import time

import pytest

from tests.support.transport import llm_datadist
from tests.support.transport.llm_datadist import LLMDataDist
from tests.support.transport.movers import (
    CACHE,
    LAYERS,
    PAGE,
    PATIENCE,
    TENSOR,
    PeerProcess,
    Side,
    device_for,
    eventually,
    shuffled,
)
from vllm_ascend_kv.memory.device import Npu
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.transport import hixl, mover
from vllm_ascend_kv.transport.backends import datadist, datadist_calls

pytestmark = pytest.mark.emulated

SETUP = "datadist/stand-in"
BLOCK = [shuffled(PAGE, PAGE)]


def test_whole_blocks_of_all_layers_are_one_pull_without_staging():
    plans = [shuffled(PAGE, TENSOR)[:5].shifted(at, at) for at in range(0, CACHE, TENSOR)]
    with device_for(SETUP) as device, Side(SETUP, device) as side, PeerProcess(SETUP) as peer:
        assert side.read(peer, plans).result(PATIENCE) is None
        assert side.holds(peer, plans)
        assert LLMDataDist.instance.pulls == [(1, range(2 * LAYERS))]


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llm_datadist", None)
    with device_for("datadist/cpu") as device, pytest.raises(RuntimeError, match="needs CANN's llm_datadist"):
        Side(SETUP, device)


def test_an_a5_gets_hixl_cs_and_refuses_an_empty_setting(monkeypatch):
    monkeypatch.setattr(Npu, "name", "Ascend950PR_9589")
    with device_for(SETUP) as device, Side(SETUP, device):
        assert LLMDataDist.instance.mode == "hixl_cs"
    with device_for(SETUP, environment={hixl.MODE_VARIABLE: ""}) as device, pytest.raises(OptionError, match="A5"):
        Side(SETUP, device)


def test_mooncakes_other_settings_do_not_count_for_the_mode():
    environment = {"ASCEND_GLOBAL_RESOURCE_CONFIG": '{"comm_resource_config.protocol_desc":["roce:device"]}'}
    with device_for(SETUP, environment=environment) as device, Side(SETUP, device) as side:
        assert side.endpoint.link_mode == LLMDataDist.instance.mode == "comm"


def test_a_failed_link_is_unlinked_once_before_the_read_ends(monkeypatch):
    monkeypatch.setattr(hixl, "TIMEOUT_MARGIN_MS", 1000)
    with device_for(SETUP, environment={"HCCL_RDMA_TIMEOUT": "5"}) as device, PeerProcess(SETUP) as peer:
        monkeypatch.setattr(llm_datadist, "DISCONNECT_SECONDS", 0.1)
        with Side(SETUP, device) as side:
            library = LLMDataDist.instance
            assert side.read(peer, BLOCK).result(PATIENCE) is None
            peer.freeze()
            assert side.read(peer, BLOCK).result(PATIENCE).cause == "transport"
            assert not library.links
        assert library.unlinks == 1


def test_a_silent_peer_is_unlinked_only_in_a_lull_or_when_it_is_back(monkeypatch):
    with (
        device_for(SETUP) as device,
        Side(SETUP, device) as side,
        PeerProcess(SETUP) as silent,
        PeerProcess(SETUP) as busy,
    ):
        library = LLMDataDist.instance
        monkeypatch.setattr(datadist_calls, "LULL_SECONDS", PATIENCE)
        side.mover._transport.idle_seconds = 0.1
        assert side.read(silent, BLOCK).result(PATIENCE) is None
        silent.freeze()
        eventually(lambda: not side.mover._readers)
        side.mover._transport.idle_seconds = PATIENCE
        assert side.read(busy, BLOCK).result(PATIENCE) is None
        assert library.unlinks == 0
        silent.thaw()
        assert side.read(silent, BLOCK).result(PATIENCE) is None
        assert library.unlinks == 1


def test_a_lull_begins_after_the_last_call_and_patience_ends(monkeypatch):
    monkeypatch.setattr(datadist_calls, "LULL_SECONDS", 0.05)
    calls, started = datadist_calls.DataDistCalls(), time.monotonic()
    with calls.call():
        calls.wait_for_lull(1, 0.15)
    calls.wait_for_lull(1, PATIENCE)
    assert 0.2 <= time.monotonic() - started < PATIENCE


def test_the_library_is_not_finalized_under_a_pull(monkeypatch):
    monkeypatch.setattr(mover, "CLOSE_SECONDS", 0.05)
    monkeypatch.setattr(datadist, "CLOSE_SECONDS", 0.05)
    with device_for(SETUP) as device, PeerProcess(SETUP) as peer:
        with Side(SETUP, device) as side:
            library = LLMDataDist.instance
            assert side.read(peer, BLOCK).result(PATIENCE) is None
            peer.freeze()
            stuck = side.read(peer, BLOCK)
            eventually(lambda: len(library.pulls) == 2)
        assert LLMDataDist.instance is library
        peer.thaw()
        assert stuck.result(PATIENCE).cause == "cancelled"
        library.finalize()
