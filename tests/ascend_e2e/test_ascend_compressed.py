"""DeepSeek V4's compressed caches and V4.1's rings inside vllm-ascend."""

from functools import cache, partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.serving.engines import LOGPROB_TOLERANCE, assert_same_answer, complete, random_prompt, token_ids
from harness.serving.evidence import assert_drained, loaded_tokens
from tests.support.ascend import step_probe
from tests.support.ascend.engines import (
    ASCEND,
    MTP,
    RECOMPUTE_SCHEDULER,
    assert_grows,
    decoder,
    deployment,
    engine,
    fresh,
    not_on_old,
    prefiller,
    prompt_tokens,
    together,
)
from tests.support.models.compressed import deepseek_v4, deepseek_v41

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]

# vllm-ascend takes these models only in bfloat16.
ENV = {"NPU_EMULATOR_EXACT": 1, **step_probe.ENV}
MODELS = {
    "v4": (deepseek_v4, ("--block-size", 32, "--max-model-len", 4352)),
    "v4.1": (deepseek_v41, ("--tokenizer-mode", "hf", "--language-model-only")),
}
SHORT = {"max_tokens": 4}
NO_V41 = not_on_old("it has no DeepSeek V4.1")
# The last token opens, continues or completes a group of 2, 4 or 128. At 160 it is the last to read a window's block.
SINGLY, BATCH = (2, 4, 127, 128, 129, 160, 256, 514), (43, 200, 384)


def start(side, model, *flags, **settings):
    folder, own_flags = MODELS[model]
    return side(folder(), "--dtype", "bfloat16", *own_flags, *step_probe.FLAGS, *flags, env=ENV, **settings)


def alone(model, *flags, **settings):
    return engine(model, None, "--no-enable-prefix-caching", *flags, **settings)


@cache
def lone(model):
    return start(alone, model).wait()


def scores(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def assert_hands_off(model, url, p, d, reference=None):
    singly, batch = [*map(fresh, SINGLY)], [*map(fresh, BATCH)]
    counters = partial(loaded_tokens, d), partial(prompt_tokens, d, "external_kv_transfer")
    before = [counter() for counter in counters]
    answers = [complete(url, prompt, **SHORT) for prompt in singly] + together(url, batch, **SHORT)
    for answer, expected in zip(
        answers, together((reference or lone(model)).url, singly + batch, **SHORT), strict=True
    ):
        assert_same_answer(answer, expected)
    for counter, first in zip(counters, before, strict=True):
        assert_grows(counter, first, sum(length - 1 for length in SINGLY + BATCH))
    assert_drained(p, d)


@not_on_old("its Transformers has no DeepSeek V4")
def test_the_emulated_v4_answers_as_transformers_does():
    """The indexer picks every row here, since Transformers does not quantise it and would pick others."""
    folder = deepseek_v4(index_topk=128)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [random_prompt(length, length, ASCEND.vocab_size) for length in (5, 126, 300)]
    with alone(folder, "--dtype", "bfloat16", env=ENV) as server:
        answers = together(server.url, prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        new = token_ids(answer)
        with torch.inference_mode():
            logits = reference(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(new)), new].tolist()
        assert scores(answer) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("model", ["v4", pytest.param("v4.1", marks=NO_V41)])
def test_a_handoff_brings_every_tensor_that_the_answer_needs(model):
    with deployment(start(prefiller, model), start(decoder, model)) as (url, p, d):
        assert_hands_off(model, url, p, d)

        def is_missed(tensor, seed):
            prompt = random_prompt(256, seed, ASCEND.vocab_size)
            step_probe.ask(d, "erase_for_next_request", *tensor)
            answer = complete(url, prompt, cache_salt=str(tensor), **SHORT)
            return scores(answer) != pytest.approx(expected_scores(seed), abs=LOGPROB_TOLERANCE)

        @cache
        def expected_scores(seed):
            return scores(complete(lone(model).url, random_prompt(256, seed, ASCEND.vocab_size), **SHORT))

        # An indexer's state shapes one key, which matters only where it changes the choice of rows.
        for tensor in step_probe.ask(d, "cache_tensors"):
            assert any(is_missed(tensor, seed) for seed in range(4)), tensor


def test_v4_with_a_draft_and_the_recompute_scheduler():
    engines = start(prefiller, "v4", *MTP), start(decoder, "v4", *MTP, additional=RECOMPUTE_SCHEDULER)
    with deployment(*engines) as deployed:
        assert_hands_off("v4", *deployed)


def test_v4_from_two_stages_to_one():
    with deployment(start(prefiller, "v4", "--pipeline-parallel-size", 2), start(decoder, "v4")) as deployed:
        assert_hands_off("v4", *deployed)


def test_v4_with_tp():
    """In bfloat16, TP changes even a lone engine's answer, so all three engines have the same."""
    tp = "--tensor-parallel-size", 2
    with deployment(start(prefiller, "v4", *tp), start(decoder, "v4", *tp)) as deployed, start(alone, "v4", *tp) as one:
        assert_hands_off("v4", *deployed, reference=one)


def test_v4_into_full_graphs():
    with deployment(start(prefiller, "v4"), start(decoder, "v4", graphs="FULL_DECODE_ONLY")) as deployed:
        assert_hands_off("v4", *deployed)


@pytest.mark.parametrize(("model", "hit"), [("v4", 4096), pytest.param("v4.1", 256, marks=NO_V41)])
def test_d_loads_what_its_prefix_cache_lacks(model, hit):
    """V4.1 never caches its windows. After a hit, its P would rebuild them only roughly."""
    on_p = ["--no-enable-prefix-caching"] * (model == "v4.1")
    with deployment(start(prefiller, model, *on_p), start(decoder, model)) as (url, p, d):
        prompt = fresh(hit + 40)
        complete(url, prompt[: hit + 1], **SHORT)
        assert_grows(partial(loaded_tokens, d), 0, hit)
        assert_same_answer(complete(url, prompt, **SHORT), complete(lone(model).url, prompt, **SHORT))
        assert_grows(partial(loaded_tokens, d), hit, 39)
        assert_drained(p, d)
