"""D sleeps through a load only when that holds up nothing else."""

import pytest

from harness.rig.engine import RigEngine, expected_output, run
from harness.rig.handoffs import both_at_once
from harness.serving.evidence import fresh_prompt, handoff_config


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_d_waits_only_while_it_has_a_load_and_nothing_to_compute(async_scheduling):
    with (
        RigEngine(handoff_config("producer")) as p,
        RigEngine(handoff_config("consumer"), async_scheduling=async_scheduling) as d,
    ):
        waits, lock = [], d.ranks[0].connector._worker._completions_lock
        lock.wait = lambda seconds, wait=lock.wait: waits.append(seconds) or wait(seconds)
        _, request = both_at_once(p, d, prompt := fresh_prompt(200))
        for _ in range(10):
            d.step()
        assert not waits, "no load has begun"

        p.step()  # The first chunk of four.
        run(d, until=lambda: waits)

        waits.clear()
        local = d.submit(fresh_prompt(20), max_tokens=10)
        run(d, until=local.is_finished)
        assert not waits

        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt)
