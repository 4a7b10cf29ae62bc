"""PausingScheduler as vLLM's real scheduler, around a fake model that checks every KV value it reads."""

import collections
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.lora.request import LoRARequest

from harness.rig.engine import RequestStatus, RigEngine, drafting, expected_output, run, runner_output
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import both_at_once
from harness.serving.engines import random_prompt
from harness.serving.evidence import handoff_config
from vllm_ascend_kv.options.pausing import VARIABLES, Caps
from vllm_ascend_kv.scheduling.policy import OVERDUE_TURNS

pytestmark = [pytest.mark.both_vllms, pytest.mark.parametrize("async_scheduling", [False, True])]
MAX_NUM_SEQS = 6
IDLE_CONNECTOR = {
    "kv_connector": "ProbeConnector",
    "kv_connector_module_path": "tests.support.connectors.probe",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"report": os.devnull},
}


class Watched(RigEngine):
    """Checks the scheduler's promises at every step."""

    def __init__(self, caps, kv_config=IDLE_CONNECTOR, policy="fcfs", **settings):
        def configure(config):
            config.scheduler_config.scheduler_cls = "vllm_ascend_kv.PausingScheduler"
            config.scheduler_config.policy = policy

        self.caps, self.batches, self.steps_left_out, self.ever_paused = caps, [], collections.Counter(), set()
        with mock.patch.dict(os.environ, {name: str(getattr(caps, field)) for field, name in VARIABLES.items()}):
            super().__init__(
                kv_config, layers=layers_of("full"), max_num_seqs=MAX_NUM_SEQS, configure=configure, **settings
            )

    def _schedule(self):
        before = list(self.scheduler.running)
        output = super()._schedule()
        batch = [self.scheduler.requests[name] for name in output.num_scheduled_tokens]
        self.batches.append(batch)
        assert len(batch) <= self.caps.requests
        assert len(batch) == 1 or sum(request.num_computed_tokens for request in batch) <= self.caps.context

        paused = [request for request in before if request.request_id in self.scheduler._paused]
        self.ever_paused.update(paused)
        assert not set(paused) & set(batch)
        for new in set(batch) - set(before):
            assert all(new.priority < request.priority for request in paused)
        if self.config.scheduler_config.policy == "fcfs" and any(
            request in self.scheduler.running for request in paused
        ):
            assert all(request in paused for request in before if request.status == RequestStatus.PREEMPTED)

        self.steps_left_out = collections.Counter({request: self.steps_left_out[request] + 1 for request in paused})
        turns = MAX_NUM_SEQS + (OVERDUE_TURNS + 1 if self.config.scheduler_config.policy == "priority" else 0)
        assert max(self.steps_left_out.values(), default=0) <= turns * self.caps.turn_steps
        return output

    def steps(self, count):
        for _ in range(count):
            self.step()


arrivals = st.fixed_dictionaries(
    {
        "length": st.integers(1, 70),
        "max_tokens": st.integers(1, 40),
        "priority": st.integers(0, 2),
        "then_steps": st.sampled_from([0, 0, 1, 5]),
        "then_abort_paused": st.sampled_from([False, False, False, True]),
    }
)


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    caps=st.builds(Caps, st.integers(1, MAX_NUM_SEQS - 1), st.integers(40, 200), st.integers(1, 4)),
    num_blocks=st.sampled_from([9, 12, 64]),
    arrivals=st.lists(arrivals, min_size=3, max_size=9),
)
def test_caps_hold_nothing_starves_and_every_block_returns(async_scheduling, policy, caps, num_blocks, arrivals):
    with Watched(caps, policy=policy, num_blocks=num_blocks, async_scheduling=async_scheduling) as engine:
        requests = []
        for seed, arrival in enumerate(arrivals):
            priority = arrival["priority"] if policy == "priority" else 0
            prompt = random_prompt(arrival["length"], seed)
            requests.append(engine.submit(prompt, max_tokens=arrival["max_tokens"], priority=priority))
            engine.steps(arrival["then_steps"])
            if arrival["then_abort_paused"] and engine.steps_left_out:
                engine.abort(next(iter(engine.steps_left_out)))
        run(engine)
        assert engine.used_blocks == 0
        for request in requests:
            if request.status != RequestStatus.FINISHED_ABORTED:
                assert list(request.output_token_ids) == expected_output(request.prompt_token_ids, request.max_tokens)
                if not request.num_preemptions:
                    assert engine.computed_tokens[request.request_id] == request.num_tokens - 1
        assert num_blocks < 64 or not any(request.num_preemptions for request in requests)


def test_admission_is_optimistic_and_growth_pauses(async_scheduling):
    with Watched(Caps(requests=5, context=100), async_scheduling=async_scheduling) as engine:
        requests = [engine.submit(random_prompt(20, seed), max_tokens=60) for seed in range(3)]
        run(engine)
        assert engine.batches[0] == requests
        assert engine.ever_paused == set(requests)
        assert [engine.computed_tokens[request.request_id] for request in requests] == [79] * 3


def test_a_higher_priority_takes_a_seat_at_once_and_the_displaced_request_still_gets_turns(async_scheduling):
    with Watched(Caps(requests=1, turn_steps=2), policy="priority", async_scheduling=async_scheduling) as engine:
        low = engine.submit(random_prompt(20), max_tokens=50, priority=1)
        engine.steps(3)
        high = engine.submit(random_prompt(20, 1), max_tokens=80, priority=0)
        run(engine, until=high.is_finished)
        assert engine.batches[3:30] == [[high]] * 27
        assert [low] in engine.batches[30:]
        run(engine)
        assert engine.computed_tokens[low.request_id] == 69


def test_a_higher_priority_that_lacks_blocks_does_not_stall_the_batch(async_scheduling):
    with Watched(Caps(requests=1), policy="priority", num_blocks=9, async_scheduling=async_scheduling) as engine:
        low = engine.submit(random_prompt(60), max_tokens=40, priority=1)
        engine.steps(2)
        high = engine.submit(random_prompt(100, 1), priority=0)
        engine.steps(55)
        assert low.is_finished()
        assert high.is_finished()


def test_aborting_a_paused_request_frees_its_blocks(async_scheduling):
    with Watched(Caps(requests=2, context=50), async_scheduling=async_scheduling) as engine:
        for seed in range(2):
            engine.submit(random_prompt(20, seed), max_tokens=30)
        run(engine, until=lambda: engine.steps_left_out)
        held = engine.used_blocks
        engine.abort(*engine.steps_left_out)
        engine.step()
        assert engine.used_blocks == held - 2


def test_a_preempted_request_may_end_while_it_is_passed_over(async_scheduling):
    with Watched(Caps(requests=2, context=70), policy="priority", async_scheduling=async_scheduling) as engine:
        ending = engine.submit(prompt := random_prompt(40, seed=1), max_tokens=1, priority=1)
        engine.step()
        if async_scheduling:  # Its only step is still in flight.
            engine.preempt(ending)
        urgent = engine.submit(random_prompt(40, seed=2), priority=0)
        run(engine)
        assert list(ending.output_token_ids) == expected_output(prompt, 1)
        assert (urgent.num_output_tokens, engine.used_blocks, engine.scheduler.requests) == (3, 0, {})


def test_caps_hold_for_requests_that_arrive_by_hand_off(async_scheduling):
    with (
        RigEngine(handoff_config("producer"), layers=layers_of("full")) as p,
        Watched(Caps(requests=3, context=130), handoff_config("consumer"), async_scheduling=async_scheduling) as d,
    ):
        prompts = [random_prompt(length, length) for length in (30, 31, 33, 150, 20, 48, 64, 17)]
        requests = [both_at_once(p, d, prompt, max_tokens=50)[1] for prompt in prompts]
        run(p, d)
        assert d.ever_paused
        for prompt, request in zip(prompts, requests, strict=True):
            assert list(request.output_token_ids) == expected_output(prompt, 50)
            assert d.computed_tokens[request.request_id] == 50
        assert (p.used_blocks, d.used_blocks) == (0, 0)


def test_a_paused_request_keeps_its_adapters_seat(async_scheduling):
    with Watched(Caps(requests=2), policy="priority", async_scheduling=async_scheduling) as engine:
        engine.scheduler.lora_config = SimpleNamespace(max_loras=1)
        engine.submit(random_prompt(5), max_tokens=8, priority=0)
        first = engine.submit(random_prompt(5, 1), max_tokens=40, priority=1, lora_request=LoRARequest("a", 1, "a"))
        engine.steps(2)
        second = engine.submit(random_prompt(5, 2), max_tokens=40, priority=0, lora_request=LoRARequest("b", 2, "b"))
        run(engine)
        assert not any(first in batch and second in batch for batch in engine.batches)
        assert (len(first.output_token_ids), len(second.output_token_ids)) == (40, 40)


def test_a_request_resumes_without_draft_placeholders(async_scheduling):
    def configure(config):
        drafting(config)
        config.scheduler_config.scheduler_cls = "vllm_ascend_kv.PausingScheduler"

    with (
        mock.patch.dict(os.environ, {VARIABLES["context"]: "40", VARIABLES["turn_steps"]: "2"}),
        RigEngine(IDLE_CONNECTOR, configure=configure, async_scheduling=async_scheduling) as engine,
    ):
        scheduler, before, resumed_with = engine.scheduler, [], []
        for seed in range(2):
            engine.submit(random_prompt(15, seed), max_tokens=25)
        while scheduler.has_unfinished_requests():  # The rig's model cannot draft.
            ids = list((output := scheduler.schedule()).num_scheduled_tokens)
            resumed_with += [output.scheduled_spec_decode_tokens.get(each) for each in ids if each not in before]
            scheduler.update_from_output(output, runner_output(ids, [[5] for _ in ids]))
            before = ids
        assert len(resumed_with) > 4 and not any(resumed_with)


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("waits_for", ["P", "another package's connector", "its grammar"])
def test_a_request_that_only_waits_keeps_nobody_out(async_scheduling, policy, waits_for):
    caps, config = (
        Caps(5, context=300, turn_steps=1),
        handoff_config("consumer") if waits_for == "P" else IDLE_CONNECTOR,
    )
    with (
        RigEngine(handoff_config("producer"), layers=layers_of("full")) as p,
        Watched(caps, config, policy, async_scheduling=async_scheduling) as d,
    ):
        low = int(policy == "priority")
        stream = d.submit(random_prompt(20), max_tokens=100, priority=low)
        d.step()
        prompt = random_prompt(290, 1)
        long = both_at_once(p, d, prompt)[1] if waits_for == "P" else d.submit(prompt)
        if waits_for == "its grammar":
            long.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        elif waits_for != "P":
            d.scheduler.connector.get_num_new_matched_tokens = lambda asked, _: (None if asked is long else 0, False)
        for seed in range(3 * OVERDUE_TURNS):
            short = d.submit(random_prompt(10, seed), max_tokens=1, priority=low)
            d.step()
            assert d.batches[-1] == [stream, short]


def test_a_request_that_does_not_fit_is_overtaken_but_not_for_ever(async_scheduling):
    with Watched(Caps(requests=5, context=100, turn_steps=1), async_scheduling=async_scheduling) as engine:
        engine.submit(random_prompt(10), max_tokens=3)
        engine.step()
        long = engine.submit(random_prompt(95, 1), max_tokens=1)
        for seed in range(2 * OVERDUE_TURNS):
            short = engine.submit(random_prompt(10, seed), max_tokens=3)
            engine.step()
            assert seed >= OVERDUE_TURNS or short in engine.batches[-1]
        assert long.is_finished()
