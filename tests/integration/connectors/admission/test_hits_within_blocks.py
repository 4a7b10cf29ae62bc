"""Under --prefix-match-unit, a local hit can end within a block, which vLLM then copies before it writes to it."""

import random

import pytest

from harness.rig.engine import IS_OLD_VLLM, RigEngine, expected_output, run
from harness.rig.handoffs import both_at_once, fresh, pair, prefill_first, warm
from harness.rig.stores import settle
from harness.serving.pool import store_config
from tests.integration.connectors.admission.test_prefix_hits import RECURRENT, SCHEDULERS, B, decoder

pytestmark = pytest.mark.skipif(IS_OLD_VLLM, reason="vLLM 0.23 has no such hits")
UNIT = 4


def matching_units(scheduler=""):
    def configure(vllm_config):
        decoder(scheduler)["configure"](vllm_config)
        vllm_config.cache_config.prefix_match_unit = UNIT

    return {"configure": configure}


def batches_of_related_prompts(count=40):
    """Each prompt goes on from an earlier one's last whole unit, or from a point before it, some by a single token."""
    rng, prompts = random.Random(0), [fresh(2 * B + UNIT + 2)]
    for _ in range(count):
        batch = []
        for earlier in rng.choices(prompts[-4:], k=rng.choice((1, 1, 3))):
            shared = max(0, (len(earlier) - 1) // UNIT - rng.choice((0, 0, 0, 1, 9))) * UNIT
            batch.append(earlier[:shared] + fresh(rng.choice((1, 1, 2, UNIT + 1, B + 3))))
        prompts += batch
        yield batch


def assert_right(requests):
    for request in requests:
        assert list(request.output_token_ids) == expected_output(request.prompt_token_ids, request.max_tokens)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("p_first", [False, True], ids=["at once", "P first"])
def test_handoffs(scheduler, async_scheduling, p_first):
    with pair(RECURRENT, matching_units(), matching_units(scheduler), async_scheduling=async_scheduling) as (p, d):
        assert warm(p, fresh(B + UNIT)) == B + UNIT
        for batch in batches_of_related_prompts():
            requests = [
                d.submit(prompt, prefill_first(p, prompt)) if p_first else both_at_once(p, d, prompt)[1]
                for prompt in batch
            ]
            run(p, d)
            assert_right(requests)
            assert {d.computed_tokens[request.request_id] for request in requests} == {3}
            assert (p.used_blocks, d.used_blocks) == (0, 0)


@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("load_async", [False, True], ids=["loads in a step", "loads apart"])
def test_the_store(async_scheduling, load_async):
    """The cache is small, so that requests are preempted and the store has what vLLM has evicted."""
    config = store_config(host_size="16MiB", load_async=load_async)
    settings = {"layers": RECURRENT, "num_blocks": 24, "async_scheduling": async_scheduling, **matching_units()}
    with RigEngine(config, **settings) as engine:
        for index, batch in enumerate(batches_of_related_prompts()):
            requests = [engine.submit(prompt, max_tokens=B + 2) for prompt in batch]
            run(engine)
            assert_right(requests)
            settle(engine)
            assert index % 4 or engine.scheduler.reset_prefix_cache()
        assert engine.metric("tokens_total", "host") > 0 and engine.metric("restored_tokens_total") > 0
