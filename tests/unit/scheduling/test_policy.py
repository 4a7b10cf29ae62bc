import logging
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from vllm_ascend_kv import scheduling
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.options.pausing import VARIABLES, Caps, required_caps
from vllm_ascend_kv.scheduling.policy import OVERDUE_TURNS, Demand, PausingPolicy

caps = st.builds(Caps, st.integers(1, 4), st.integers(1, 200), st.integers(1, 3))
demands = st.builds(Demand, st.integers(1, 150), st.integers(0, 2))


@given(caps, st.lists(demands, min_size=1, max_size=6), st.none() | demands)
def test_caps_hold_and_everyone_runs_even_if_the_waiting_request_never_starts(caps, demands, waiting):
    policy, admitted = PausingPolicy(caps), {str(index): demand for index, demand in enumerate(demands)}
    ran = set()
    for _ in range((OVERDUE_TURNS + len(admitted) + 1) * caps.turn_steps):
        step = policy.plan(admitted, waiting)
        ran |= admitted.keys() - step.paused
        batch = [demand for name, demand in admitted.items() if name not in step.paused]
        if waiting and step.admits(waiting):
            batch.append(waiting)
        assert 1 <= len(batch) <= caps.requests
        assert len(batch) == 1 or sum(demand.context for demand in batch) <= caps.context
    assert ran == admitted.keys()


def test_equal_requests_take_equal_turns():
    policy, admitted = PausingPolicy(Caps(context=100, turn_steps=2)), dict.fromkeys("abc", Demand(40))
    assert "".join(policy.plan(admitted).paused.pop() for _ in range(9)) == "cbbaaccbb"


def test_only_a_higher_priority_overtakes_a_paused_request():
    step = PausingPolicy(Caps(context=100)).plan(dict.fromkeys("ab", Demand(60, priority=1)))
    assert not step.admits(Demand(10, priority=1))
    assert step.admits(Demand(10, priority=0))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "needs a cap"),
        ({"turn_steps": "4"}, "needs a cap"),
        ({"context": "8k"}, "ASCEND_KV_MAX_STEP_CONTEXT cannot be '8k': it must be a whole number above 0"),
        ({"requests": "0"}, "ASCEND_KV_MAX_STEP_REQUESTS cannot be '0': it must be a whole number"),
        ({"requests": "2", "turn_steps": "-1"}, "ASCEND_KV_TURN_STEPS cannot be '-1'"),
        ({"requests": "16"}, r"below --max-num-seqs \(16\)"),
    ],
)
def test_bad_options_are_named(monkeypatch, values, message):
    for field, value in values.items():
        monkeypatch.setenv(VARIABLES[field], value)
    with pytest.raises(OptionError, match=message):
        required_caps(max_num_seqs=16)


@pytest.mark.parametrize("text", ["7", " 7\n", "007"])
def test_a_cap_may_have_spaces_and_leading_zeros(monkeypatch, text):
    monkeypatch.setenv(VARIABLES["requests"], text)
    assert required_caps(max_num_seqs=16) == Caps(requests=7)


@pytest.mark.parametrize(("cap", "notices"), [("4", 1), ("", 0)])
def test_start_up_says_once_when_vllm_ascend_would_replace_the_scheduler(monkeypatch, tmp_path, caplog, cap, notices):
    (tmp_path / "vllm_ascend.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {VARIABLES["requests"]: cap})
    monkeypatch.setattr(scheduling, "logger", logging.getLogger(__name__))  # vLLM's loggers do not propagate.
    monkeypatch.setattr(scheduling.metrics, "REGISTRY", CollectorRegistry())
    scheduling.prepare()
    scheduling.prepare()
    assert caplog.text.count("recompute_scheduler_enable") == notices
