"""The emulator itself: a lone engine inside vllm-ascend answers as Transformers does on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.serving.engines import LOGPROB_TOLERANCE, token_ids
from tests.support.ascend.engines import TOLERANCES, fresh, lone, together

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]


@pytest.mark.parametrize("model", ["gqa", "moe", "mla"])
def test_log_probabilities_equal_those_of_transformers(model):
    reference = AutoModelForCausalLM.from_pretrained(lone(model).model, dtype=torch.float32)
    prompts = [*map(fresh, (5, 129, 600))]
    for prompt, answer in zip(prompts, together(lone(model).url, prompts), strict=True):
        new = token_ids(answer)
        with torch.inference_mode():
            logits = reference(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(new)), new].tolist()
        got = answer["choices"][0]["logprobs"]["token_logprobs"]
        assert got == pytest.approx(expected, abs=TOLERANCES.get(model, LOGPROB_TOLERANCE))
