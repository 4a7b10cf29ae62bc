"""Runs tests/support/simulation/engines.py, and shows that it finds each fault whose fix is taken out.

ENGINE_SCHEDULES and ENGINE_FIRST_SEED make the run longer, or another one.
"""

import os

import pytest

from harness.rig.engine import IS_OLD_VLLM
from tests.support.simulation.engines import simulate
from vllm_ascend_kv import threads
from vllm_ascend_kv.connectors.admission import block_ledger
from vllm_ascend_kv.connectors.admission import review as admission
from vllm_ascend_kv.connectors.handoff import prefill as handoff_prefill
from vllm_ascend_kv.handoff import claims, offers

pytestmark = pytest.mark.both_vllms
FIRST = int(os.getenv("ENGINE_FIRST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.getenv("ENGINE_SCHEDULES", "100")))
only_old = pytest.mark.skipif(not IS_OLD_VLLM, reason="only vLLM 0.23 has this fault")


@pytest.mark.timeout(0)
def test_schedules():
    seen = simulate(SEEDS)
    assert all(seen[kind] for kind in ("answers", "errors", "preemptions", "handoff", "host", "restored")), seen


@pytest.mark.emulated
@pytest.mark.timeout(0)
def test_schedules_under_vllm_ascends_recompute_scheduler():
    seen = simulate(SEEDS[: len(SEEDS) // 2], recompute_scheduler=True)
    assert all(seen[kind] for kind in ("answers", "preemptions", "handoff", "restored")), seen


def nothing(*_):
    pass


def unless_failed(request, holds=block_ledger._holds_blocks):
    return holds(request) and (request.num_computed_tokens > 0 or request.status.name == "RUNNING")


def pin_only_when_finished(side, prefill, pin=handoff_prefill.PrefillSide._pin):
    if prefill.request.is_finished():
        pin(side, prefill)


def leave_aborted_loads_to_vllm(self, request, finished=admission.Admission.finished):
    self._unreported.discard(request.request_id)
    finished(self, request)


def unless_loading(self, request, loads, admitted=block_ledger.BlockLedger.admitted):
    admitted(self, request, False)


FAULTS = {
    "nothing is reserved": (block_ledger.BlockLedger, "has_room", lambda *_: True),
    "every prefill is promised": (block_ledger.BlockLedger, "promise", lambda *_: True),
    "nothing is pinned": (block_ledger.BlockLedger, "pin", lambda *_: []),
    "the last chunk pins nothing": (handoff_prefill.PrefillSide, "_pin", pin_only_when_finished),
    "full engines wait for each other": (claims.ClaimBook, "decline", nothing),
    "a hung P is waited for": (offers.OfferBook, "give_up_unfinished", nothing),
    "a hung D is waited for": (claims.ClaimBook, "fail_all", nothing),
    "a background error is swallowed": (threads.ErrorLatch, "check", nothing),
    "an aborted load keeps its id": (admission.Admission, "finished", leave_aborted_loads_to_vllm),
    "loads reserve nothing": (block_ledger.BlockLedger, "admitted", unless_loading),
    "a failed load is forgotten": (block_ledger, "_holds_blocks", unless_failed),
}
ON_OLD_ONLY = ("loads reserve nothing", "a failed load is forgotten")


@pytest.mark.full
@pytest.mark.parametrize("fault", [pytest.param(name, marks=[only_old] * (name in ON_OLD_ONLY)) for name in FAULTS])
def test_it_finds(fault, monkeypatch):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(AssertionError):
        simulate(range(2000))
