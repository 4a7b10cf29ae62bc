"""The CPU platform against Hugging Face Transformers, and what it shows a connector."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from harness.serving.engines import (
    LOGPROB_TOLERANCE,
    Engine,
    assert_same_answer,
    complete,
    post,
    random_prompt,
    token_ids,
)
from harness.serving.models import VOCAB_SIZE, model_path
from tests.support.marks import FULL_ON_OLD_VLLM

pytestmark = [pytest.mark.both_vllms, *FULL_ON_OLD_VLLM]
CHUNKED = ("--max-num-batched-tokens", 64)
PROMPT = random_prompt(150)


@functools.cache
def reference_model(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model_path(name), dtype=torch.float32).requires_grad_(False)


def reference_logits(name, prompt, answer):
    """Transformers' logits for each token of the answer."""
    tokens = torch.tensor([prompt + answer[:-1]])
    return reference_model(name)(tokens, logits_to_keep=len(answer)).logits[0]


def assert_matches_transformers(name, url):
    """Batched prompts around the block, window and chunk sizes; then again, from the prefix cache."""
    prompts = [random_prompt(length, seed=length) for length in (1, 16, 33, 150)]
    for _ in range(2):
        answer = complete(url, prompts, max_tokens=20)
        for index, prompt in enumerate(prompts):
            tokens = token_ids(answer, index)
            best = reference_logits(name, prompt, tokens).log_softmax(-1).max(-1)
            assert tokens == best.indices.tolist()
            logprobs = answer["choices"][index]["logprobs"]["token_logprobs"]
            assert logprobs == pytest.approx(best.values.tolist(), abs=LOGPROB_TOLERANCE)


@pytest.mark.parametrize("name", ["gqa", "sliding", "mla", pytest.param("kv_heavy", marks=pytest.mark.full)])
def test_one_wrong_block_shows_in_the_test_models(name):
    answer = random_prompt(8, seed=1)
    other = PROMPT[:16] + random_prompt(16, seed=2) + PROMPT[32:]
    right, wrong = (reference_logits(name, prompt, answer).log_softmax(-1) for prompt in (PROMPT, other))
    assert (right - wrong).gather(1, right.argmax(-1, keepdim=True)).abs().max() > 10 * LOGPROB_TOLERANCE


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mla", "split"),
        pytest.param("sliding", "paged", marks=pytest.mark.full),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("gqa", "split"), ("gqa", "fused"), ("sliding", "split"), ("mla", "paged"), ("mla", "fused")]
        ),
    ],
)
def test_models_are_right_and_connectors_see_the_layout(name, layout, tmp_path):
    report = tmp_path / "report"
    probe = {
        "kv_connector": "ProbeConnector",
        "kv_connector_module_path": "tests.support.connectors.probe",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"report": str(report)},
    }
    with Engine(name, probe, *CHUNKED, layout=layout) as engine:
        assert_matches_transformers(name, engine.url)
    calls = [json.loads(line) for line in report.read_text().splitlines()]
    layers = {call["layer"]: call["parts"] for call in calls if call["hook"] == "register"}
    assert len(layers) == 4
    first_step = [(call["hook"], call["layer"]) for call in calls[4:12]]
    assert first_step == [(hook, layer) for layer in sorted(layers) for hook in ("wait", "save")]

    for parts in layers.values():
        if layout == "fused":
            assert len(parts) == 1
            continue
        shapes = [[16, 1, 64], [16, 1, 16]] if name == "mla" else [[16, 4, 32]] * 2
        sizes = [tokens * heads * dim for tokens, heads, dim in shapes]
        for part, shape, size in zip(parts, shapes, sizes, strict=True):
            assert part["shape"][1:] == shape
            assert part["strides"] == [size if layout == "split" else sum(sizes), shape[1] * shape[2], shape[2], 1]
        blocks_between = parts[0]["shape"][0] if layout == "split" else 1
        assert parts[1]["address"] - parts[0]["address"] == blocks_between * sizes[0] * 4


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("gqa", "--tensor-parallel-size=2"),
        ("gqa", "--pipeline-parallel-size=2"),
        ("gqa", "--data-parallel-size=2"),
        ("gqa", "--no-async-scheduling"),
        ("mla", "--tensor-parallel-size=2"),
        ("sliding", "--pipeline-parallel-size=2"),
    ],
)
def test_parallel_and_synchronous_engines_are_right(name, flag):
    with Engine(name, None, *CHUNKED, flag) as engine:
        assert_matches_transformers(name, engine.url)


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "flags", "message"),
    [
        ("pagd", (), "ASCEND_KV_CPU='pagd' is not a KV layout; use one of paged, split, fused"),
        ("paged", ("--kv-cache-dtype", "fp8"), "does not support a quantised KV cache"),
    ],
)
def test_what_is_unsupported_stops_start_up(layout, flags, message):
    with pytest.raises(RuntimeError, match=message):
        Engine("gqa", None, *flags, layout=layout).wait()


@pytest.mark.full
def test_engines_end_with_a_killed_test_process():
    script = "from harness.serving.engines import Engine; print(Engine('gqa').wait().pid, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        family = [server.parent(), server, *server.children(recursive=True)]
        os.killpg(server.pid, signal.SIGSTOP)
        owner.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(alive, family)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def url():
    with Engine("gqa", None, *CHUNKED, "--max-model-len", 256, "--no-enable-prefix-caching") as engine:
        yield engine.url


@pytest.fixture(scope="module")
def greedy(url):
    return token_ids(complete(url, PROMPT))


def test_greedy(url):
    assert_matches_transformers("gqa", url)


@pytest.mark.parametrize(("option", "value"), [("top_k", 3), ("top_p", 0.02), ("min_p", 0.5)])
def test_truncation(url, option, value):
    tokens = token_ids(complete(url, PROMPT, temperature=1, seed=0, max_tokens=16, **{option: value}))
    probs = reference_logits("gqa", PROMPT, tokens).softmax(-1)
    chosen = probs.gather(1, torch.tensor(tokens)[:, None])
    likelier = probs > chosen
    assert likelier.any(), "it never left the greedy path"
    allowed = {
        "top_k": likelier.sum(-1) < value,
        "top_p": (probs * likelier).sum(-1) < value,
        "min_p": chosen[:, 0] >= value * probs.amax(-1),
    }
    assert allowed[option].all()


def test_samples_follow_the_distribution(url):
    answer = complete(url, [7], temperature=0.5, n=100, seed=0, max_tokens=1, logit_bias={10: 40, 11: 40})
    share = sum(token_ids(answer, choice) == [10] for choice in range(100)) / 100
    expected = (reference_logits("gqa", [7], [0])[0, [10, 11]] / 0.5).softmax(-1)[0].item()
    assert share == pytest.approx(expected, abs=0.15)


def test_a_seed_gives_one_answer_in_any_batch(url):
    seeded = functools.partial(complete, url, PROMPT, temperature=1, n=2, seed=5)
    alone = seeded()
    assert token_ids(alone, 0) != token_ids(alone, 1)
    assert token_ids(alone) != token_ids(seeded(seed=7))
    with ThreadPoolExecutor() as pool:
        unseeded = pool.submit(complete, url, [5], temperature=1, max_tokens=60)
        assert_same_answer(seeded(), alone)
        unseeded.result()


def test_penalties(url):
    few = [PROMPT[0], 10, 11]
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.4}
    tokens = token_ids(complete(url, PROMPT, max_tokens=16, allowed_token_ids=few, **penalties))
    for position, logits in enumerate(reference_logits("gqa", PROMPT, tokens)[:, few]):
        counts = torch.tensor([tokens[:position].count(token) for token in few])
        seen = torch.tensor([token in PROMPT + tokens[:position] for token in few])
        logits = torch.where(seen, torch.where(logits > 0, logits / 1.5, logits * 1.5), logits)
        assert tokens[position] == few[(logits - 0.7 * counts - 0.4 * (counts > 0)).argmax()]


def test_min_tokens_holds_back_a_stop_token(url):
    tokens = token_ids(complete(url, PROMPT, logit_bias={10: 100}, stop_token_ids=[10], min_tokens=3))
    assert len(tokens) == 4
    assert tokens.index(10) == 3


def test_bad_words(url):
    (word,) = post(f"{url}/tokenize", {"prompt": "cat"})["tokens"]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {word: 100}, "max_tokens": 2}

    def reply(**fields):
        return post(f"{url}/v1/chat/completions", chat | fields)["choices"][0]["message"]["content"]

    assert reply() == "catcat"
    assert reply(bad_words=["cat"], temperature=0) != "catcat"


def test_structured_output(url):
    answer = complete(url, PROMPT, structured_outputs={"choice": ["yes", "no"]}, ignore_eos=False)
    assert answer["choices"][0]["text"] in ("yes", "no")


def test_prompt_and_top_logprobs(url):
    choice = complete(url, PROMPT, max_tokens=1, logprobs=3, prompt_logprobs=0)["choices"][0]
    expected = reference_logits("gqa", PROMPT[:1], [*PROMPT[1:], 0]).log_softmax(-1)
    for token, entry, row in zip(PROMPT[1:], choice["prompt_logprobs"][1:], expected[:-1], strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=LOGPROB_TOLERANCE)
    top = sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)
    assert top == pytest.approx(expected[-1].topk(3).values.tolist(), abs=LOGPROB_TOLERANCE)


def test_a_request_may_fill_the_context(url):
    assert len(token_ids(complete(url, random_prompt(250), max_tokens=6))) == 6


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": list(range(2000))},
        {"logit_bias": dict.fromkeys(range(2000), 1)},
        {"stop_token_ids": list(range(200)), "min_tokens": 1},
        {"stop_token_ids": [VOCAB_SIZE], "min_tokens": 1},
        {"logit_bias": {-1: 1}},
    ],
)
def test_a_request_that_the_sampler_cannot_take_is_refused(url, greedy, fields):
    with pytest.raises(urllib.error.HTTPError, match="400"):
        complete(url, PROMPT, **fields)
    assert token_ids(complete(url, PROMPT)) == greedy
