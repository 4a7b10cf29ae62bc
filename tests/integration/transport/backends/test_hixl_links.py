"""What Mooncake on Ascend and LLM-DataDist have in common: HIXL's link modes and the network card's retries."""

import logging
import time
from unittest.mock import patch

import msgspec
import numpy as np
import pytest

from tests.support.transport import llm_datadist, mooncake_ascend
from tests.support.transport.movers import PAGE, PATIENCE, PeerProcess, Side, device_for, shuffled
from vllm_ascend_kv.memory.plan import Plan, Repeat
from vllm_ascend_kv.transport import hixl, mooncake_engine
from vllm_ascend_kv.transport.messages import Fetch

MOONCAKE, DATADIST = "mooncake/stand-in", "datadist/stand-in"
HIXL_CS = {"ASCEND_LOCAL_COMM_RES": '{"version":"1.3"}'}
PLANS = [shuffled(PAGE, 4 * PAGE)]

pytestmark = [pytest.mark.emulated, pytest.mark.parametrize("setup", [MOONCAKE, DATADIST])]


def library(setup, device):
    if setup == DATADIST:
        return llm_datadist.LLMDataDist.instance
    return mooncake_engine.shared_engine("127.0.0.1", device).raw


@pytest.mark.parametrize(
    ("driver", "environment", "mode", "logged"),
    [
        ("25.5.0", {}, "hixl_cs", "A2 in the mode hixl_cs."),
        ("25.3.rc1", {}, "comm", "CANN is 9.1.0 and the driver is 25.3.1"),
        ("25.5.0", {"ASCEND_LOCAL_COMM_RES": ""}, "comm", "as ASCEND_LOCAL_COMM_RES or"),
    ],
)
def test_the_mode_is_chosen_sent_and_logged_once(setup, driver, environment, mode, logged, tmp_path, monkeypatch):
    (tmp_path / "ascend_toolkit_install.info").write_text("version=9.1.0\n")
    (tmp_path / "version.info").write_text(f"Version={driver}\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    monkeypatch.setattr(hixl, "DRIVER_INFO", tmp_path / "version.info")
    monkeypatch.setattr(mooncake_ascend, "DRIVER_HAS_HIXL_CS", driver == "25.5.0")
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(hixl, "logger", logging.Logger("links"))
    hixl.logger.addHandler(handler)
    with device_for(setup, environment=environment) as device, Side(setup, device) as side:
        assert library(setup, device).mode == side.endpoint.link_mode == mode
    assert [logged in line for line in lines] == [True]


def test_a_peer_in_another_mode_is_refused_with_the_setting(setup):
    with device_for(setup) as device, Side(setup, device) as side, PeerProcess(setup, environment=HIXL_CS) as peer:
        error = side.read(peer, PLANS).result(PATIENCE)
        assert error.cause == "incompatible"
        assert "hixl_cs on the peer and comm here. Set ASCEND_LOCAL_COMM_RES" in str(error)


def test_a_convolution_states_few_short_runs_are_staged_only_if_the_link_needs_whole_pages(setup):
    layers = np.arange(30) * PAGE
    plans = [Plan(layers, layers[::-1].copy(), np.full(30, 1024), (Repeat(3, 4096, 8192), Repeat(3, 1024, 2048)))]
    with (
        device_for(setup, environment=HIXL_CS) as device,
        Side(setup, device) as side,
        PeerProcess(setup, environment=HIXL_CS) as peer,
        patch.object(Fetch, "of", wraps=Fetch.of) as fetch,
    ):
        assert side.read(peer, plans).result(PATIENCE) is None
        assert side.holds(peer, plans)
        assert fetch.called == (setup == DATADIST)


def test_a_peer_that_sends_no_mode_is_read(setup):
    with (
        device_for(setup, environment=HIXL_CS) as device,
        Side(setup, device) as side,
        PeerProcess(setup, environment=HIXL_CS) as peer,
    ):
        peer.endpoint = msgspec.structs.replace(peer.endpoint, link_mode="")
        assert side.read(peer, PLANS).result(PATIENCE) is None
        assert side.holds(peer, PLANS)


@pytest.mark.parametrize(
    ("environment", "seconds"),
    [({}, 37.36), ({"HCCL_RDMA_TIMEOUT": "17"}, 7.295), ({"ASCEND_TRANSFER_TIMEOUT": "900"}, 0.9)],
)
def test_a_transfer_outlasts_the_cards_retries_unless_the_operator_says_otherwise(setup, environment, seconds):
    with device_for(setup, environment=environment | {"MC_TRANSFER_TIMEOUT": "5"}) as device, Side(setup, device):
        assert library(setup, device).timeout == seconds
        if setup == MOONCAKE:  # Its own wait must never end a read that may still be queued.
            assert library(setup, device).wait_seconds == 86400


def test_a_short_transfer_timeout_does_not_shorten_the_wait_for_late_bytes(setup, monkeypatch):
    monkeypatch.setattr(hixl, "TIMEOUT_MARGIN_MS", 200)
    monkeypatch.setattr(llm_datadist, "DISCONNECT_SECONDS", 0.1)
    environment = {"HCCL_RDMA_TIMEOUT": "16", "ASCEND_TRANSFER_TIMEOUT": "400"}  # The card retries for 2.1 s.
    with device_for(setup, environment=environment) as device, Side(setup, device) as side, PeerProcess(setup) as peer:
        assert any(side.read(peer, PLANS).result(PATIENCE) is None for _ in range(5))  # A busy host may need 0.4 s.
        peer.freeze()
        assert side.read(peer, PLANS).result(PATIENCE).cause == "transport"
        side.buffer.tensor[: 4 * PAGE] = 0
        peer.thaw()
        time.sleep(0.3)
        assert not side.bytes().any()
