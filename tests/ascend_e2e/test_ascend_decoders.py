"""Decode engines as vllm-ascend's guides configure them: the recompute scheduler, and those that cannot prefill."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.serving.engines import complete, free_port, post
from harness.serving.evidence import assert_drained, eventually, handoff_config, loaded_tokens
from tests.support.ascend import guides
from tests.support.ascend.engines import (
    BLOCK,
    IS_OLD,
    RECOMPUTE_SCHEDULER,
    assert_right,
    deployment,
    engine,
    fresh,
    host_store,
    lone,
    not_on_old,
    prefiller,
    prompt_tokens,
    together,
)
from tests.support.connectors.multi import multi_config

pytestmark = pytest.mark.both_vllms
full = pytest.mark.full
# Room for three prompts of two blocks, but not for the third block that each needs after eight tokens.
CROWDED = ("--num-gpu-blocks-override", 8, "--max-model-len", 384, "--no-enable-prefix-caching")
PROMPT_TOKENS, ANSWER_TOKENS = 248, 20
WITH_STORE = multi_config(handoff_config("consumer"), host_store("consumer"))
ONE_BLOCK = "520KiB"
MTP = ("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2}))


def crowding_prompts():
    return [fresh(PROMPT_TOKENS) for _ in range(3)]


def prefill_first(p, d, prompts):
    """As vllm-router does it. D's requests arrive together, so they are sure to crowd each other."""
    tickets = [
        answer["kv_transfer_params"]
        for answer in together(p.url, prompts, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    ]
    with ThreadPoolExecutor(len(prompts)) as threads:
        on_d = [{"max_tokens": ANSWER_TOKENS, "kv_transfer_params": ticket} for ticket in tickets]
        return list(threads.map(lambda prompt, fields: complete(d.url, prompt, **fields), prompts, on_d))


@pytest.mark.parametrize(
    ("model", "kv_config", "flags", "additional"),
    [
        pytest.param("gqa", handoff_config("consumer"), (), {}, id="two keys"),
        pytest.param("gqa", WITH_STORE, (), {}, id="store", marks=full),
        pytest.param("mla", handoff_config("consumer"), (), {"enable_kv_nz": True}, id="NZ", marks=full),
        pytest.param("mla-mtp", handoff_config("consumer"), MTP, {}, id="MTP", marks=full),
    ],
)  # fmt: skip
def test_the_recompute_scheduler_cuts_no_answer_short(model, kv_config, flags, additional):
    d = engine(model, kv_config, *CROWDED, *flags, additional=RECOMPUTE_SCHEDULER | additional)
    with deployment(prefiller(model, *flags), d) as (url, p, d):
        prompts = crowding_prompts() + crowding_prompts()
        answers = prefill_first(p, d, prompts[:3]) + together(url, prompts[3:], max_tokens=ANSWER_TOKENS)
        assert_right(d, answers, prompts, max_tokens=ANSWER_TOKENS)
        assert_drained(p, d)
        assert d.metric("vllm:num_preemptions_total") and d.metric("ascend_kv_restored_tokens_total") > PROMPT_TOKENS
        assert loaded_tokens(d) == 6 * (PROMPT_TOKENS - 1) and d.metric("ascend_kv_recomputed_tokens_total") == 0


@full
@not_on_old("it has no append-prefill")
def test_later_turns_that_go_straight_to_d_outlive_preemption():
    """Under `decoder_append_prefill_enable`, D takes such a turn only if it still has the conversation's start."""
    children = guides.config("MooncakeConnectorV2", "consumer"), guides.config("PreemptOffloadConnector", "consumer")
    additional = {"scheduler_config": RECOMPUTE_SCHEDULER | {"decoder_append_prefill_enable": True}}
    flags = *CROWDED[:-1], "--enable-prefix-caching"
    d = engine("gqa", guides.multi("consumer", *children), *flags, additional=additional, env=guides.TAKE_OVER)
    only_if_cached = {"vllm_xargs": {"require_decoder_cache_hit": 1}, "max_tokens": ANSWER_TOKENS}
    with deployment(prefiller("gqa"), d) as (url, p, d):
        turns = crowding_prompts()
        together(url, [turn[: BLOCK + 2] for turn in turns], max_tokens=2)
        assert_right(d, together(d.url, turns, **only_if_cached), turns, max_tokens=ANSWER_TOKENS)
        assert d.metric("ascend_kv_restored_tokens_total") > 0 and loaded_tokens(d) == 3 * (BLOCK + 1)
        (missed,) = complete(d.url, fresh(PROMPT_TOKENS), logprobs=None, **only_if_cached)["choices"]
        assert (missed["text"], missed["stop_reason"]) == ("", -1)
        assert_drained(p, d)


def stream(url, route, **body):
    body |= {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as response:
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    choices = [event["choices"][0] for event in events[:-1]]
    text = "".join(choice["delta"].get("content") or "" if "delta" in choice else choice["text"] for choice in choices)
    usage = [events[-1]["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    return text, [choice["finish_reason"] for choice in choices if choice.get("finish_reason")], usage


@full
def test_without_room_the_proxy_completes_the_answer_through_p():
    d = engine("gqa", handoff_config("consumer", host_size=ONE_BLOCK), *CROWDED, additional=RECOMPUTE_SCHEDULER)
    with deployment(prefiller("gqa"), d) as (url, _, d), ThreadPoolExecutor(3) as threads:

        def cuts():
            return d.metric("ascend_kv_failures_total", cause="no_swap_space")

        answers = together(url, prompts := crowding_prompts(), max_tokens=ANSWER_TOKENS)
        assert_right(d, answers, prompts, max_tokens=ANSWER_TOKENS)
        for route, field in (("/v1/completions", "prompt"), ("/v1/chat/completions", "messages")):
            before = eventually(cuts, 10)
            # Words from t300 on, since the tokenizer splits t1 and t2 off as special tokens.
            texts = [" ".join(f"t{300 + token % 200}" for token in prompt) for prompt in crowding_prompts()]
            values = texts if field == "prompt" else [[{"role": "user", "content": text}] for text in texts]
            bodies = [{"route": route, field: value, "max_tokens": ANSWER_TOKENS} for value in values]
            ours, expected = (
                list(threads.map(lambda body, at=at: stream(at, **body), bodies)) for at in (url, lone("gqa").url)
            )
            assert ours == expected and cuts() > before
        assert d.metric("ascend_kv_misses_total") == d.metric("vllm:num_preemptions_total") == 0
        assert prompt_tokens(d, "local_compute") <= 9 + cuts()  # Only the last token of each hand-off.


@pytest.mark.parametrize(
    ("model", "additional", "policy", "reason"),
    [
        pytest.param("mla", {"enable_kv_nz": True}, "recompute", "enable_kv_nz", id="NZ"),
        pytest.param("mla-w8a8", {}, "fail", "MLAPO", id="MLAPO", marks=[full, not_on_old("MLAPO is not emulated")]),
    ],
)
def test_a_decode_engine_never_prefills_if_it_cannot(model, additional, policy, reason):
    d = engine(model, handoff_config("consumer", policy=policy), additional=additional)
    with deployment(prefiller(model), d) as (url, p, d):
        for fields in ({}, {"prompt_logprobs": 0}, {"echo": True}, {"kv_transfer_params": {"do_remote_prefill": 1}}):
            with pytest.raises(urllib.error.HTTPError) as refusal:
                complete(d.url, fresh(140), **fields)
            assert refusal.value.code == 500 and (IS_OLD or reason in refusal.value.reason)
        assert reason in d.log() and prompt_tokens(d, "local_compute") == 0
        prompts = [fresh(129), fresh(140), fresh(1)]
        scored = complete(url, prompts[0], prompt_logprobs=0)
        assert len(scored["choices"][0]["prompt_logprobs"]) == 129
        assert_right(d, [scored, *(complete(url, prompt) for prompt in prompts[1:])], prompts)
        assert loaded_tokens(d) == 139
        assert_drained(p, d)


@full
def test_vllm_ascends_own_connector_is_named_and_left_alone():
    sizes = {side: {"dp_size": 1, "tp_size": 1} for side in ("prefill", "decode")}
    theirs = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer", "kv_connector_extra_config": sizes}
    with deployment(prefiller("gqa"), engine("gqa", theirs | {"kv_port": free_port()})) as (url, _, d):
        for route, body in (("/v1/completions", {"prompt": fresh(140)}), ("/health", None)):
            with pytest.raises(urllib.error.HTTPError) as refusal:
                post(url + route, body) if body else urllib.request.urlopen(url + route)
            assert refusal.value.code == 503
            assert "no hand-off connector" in (refusal.value.reason if body else refusal.value.read().decode())
        assert_right(d, [complete(d.url, prompt := fresh(140))], [prompt])


@full
def test_engines_without_statistics_hand_off():
    """This D cannot prefill, so an answer shows that it was given the KV."""
    p, d = (
        engine("mla", handoff_config(role), "--disable-log-stats", additional=additional)
        for role, additional in (("producer", {}), ("consumer", {"enable_kv_nz": True}))
    )
    with deployment(p, d) as (url, _, _):
        assert_right(d, [complete(url, prompt := fresh(140))], [prompt])
