import sys

import pytest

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
    shuffled,
)

pytestmark = pytest.mark.emulated

SETUP = "datadist/stand-in"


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
