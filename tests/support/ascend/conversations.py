"""A conversation that moves between engines through a pool."""

import re
from functools import partial
from math import lcm

from harness.serving.engines import LOGPROB_TOLERANCE, assert_same_answer, complete, token_ids
from harness.serving.evidence import eventually
from tests.support.ascend.engines import TOLERANCES, assert_grows, fresh, prompt_tokens

ANSWER = {"max_tokens": 12}


def hit_step(*engines):
    return lcm(*(int(re.search(r"Hits end every (\d+) tokens", server.log())[1]) for server in engines))


def has_published(server):
    saved = partial(server.metric, "ascend_kv_saved_tokens_total")
    return saved(path="pool") == saved(path="host") > 0


def converse(engines, lone, turns=3, unchecked=None):
    """The engines answer in turn. Each answer crosses a boundary, and the next engine computes only what follows it."""
    history, step = [], hit_step(*engines)
    for turn in range(turns):
        server, prompt = engines[turn % len(engines)], history + fresh((turn + 1) * step - 3 - len(history))
        computed = partial(prompt_tokens, server, "local_compute")
        pooled = partial(server.metric, "ascend_kv_tokens_total", path="pool")
        before = computed(), pooled()
        answer = complete(server.url, prompt, **ANSWER)
        if server is not unchecked:
            tolerance = TOLERANCES.get(server.model_name, LOGPROB_TOLERANCE)
            assert_same_answer(answer, complete(lone.url, prompt, **ANSWER), tolerance)
        assert_grows(computed, before[0], step - 3)
        assert (pooled() > before[1]) == (turn > 0)
        eventually(partial(has_published, server))
        history = prompt + token_ids(answer)
