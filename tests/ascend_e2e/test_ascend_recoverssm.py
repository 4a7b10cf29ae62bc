"""`--use-replayssm` inside vllm-ascend, which verifies drafts against a GDN state and commits the accepted ones."""

import json
from functools import partial

import pytest

from harness.serving.engines import assert_same_answer, complete, random_prompt
from harness.serving.evidence import assert_drained, handoff_config, loaded_tokens
from tests.support.ascend import step_probe
from tests.support.ascend.engines import ASCEND, assert_grows, deployment, engine

pytestmark = pytest.mark.full

# RecoverSSM needs bfloat16, in which a decoding step rounds otherwise than a prefill.
FLAGS, TOLERANCE = ("--dtype", "bfloat16", "--no-enable-prefix-caching", *step_probe.FLAGS), 0.1
ENV = {"NPU_EMULATOR_EXACT": 1, **step_probe.ENV}
FORCED = {"allowed_token_ids": [100], "max_tokens": 3}


def recovering(role, drafts):
    """vllm-ascend admits it only under the names of its own connectors."""
    config = handoff_config(role, "MooncakePullConnector") | {"kv_connector_module_path": "vllm_ascend_kv"}
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": drafts})
    return engine("gdn", config, *FLAGS, "--use-replayssm", "--speculative-config", speculation, env=ENV)


def test_the_state_moves_and_the_records_need_not():
    engines = recovering("producer", 1), recovering("consumer", 2)
    with deployment(*engines) as (url, p, d), engine("gdn", None, *FLAGS, env=ENV) as lone:
        for length in (2, 258):
            before, prompt = loaded_tokens(d), random_prompt(length, length, ASCEND.vocab_size)
            answer = complete(url, prompt, **FORCED)
            assert_same_answer(answer, complete(lone.url, prompt, **FORCED), TOLERANCE)
            assert_grows(partial(loaded_tokens, d), before, length - 1)

        def answer_without(index):
            tensors = step_probe.ask(d, "cache_tensors")
            group, layer, _ = next(each for each in tensors if each[2] == 2)
            step_probe.ask(d, "erase_for_next_request", group, layer, index)
            return complete(url, prompt, **FORCED)

        assert_same_answer(answer_without(2), answer)
        with pytest.raises(AssertionError, match="log-probabilities differ"):
            assert_same_answer(answer_without(1), answer, TOLERANCE)
        assert_drained(p, d)
