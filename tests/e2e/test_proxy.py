"""The proxy in front of two prefill and two decode engines, beside one engine without a connector."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import anthropic
import openai
import psutil
import pytest

from harness.serving.engines import Engine, assert_same_answer, complete, post, random_prompt, start_all
from harness.serving.processes import wait_until
from harness.serving.proxy import Proxy

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for /v1/completions.

SECRET = {"ASCEND_KV_SECRET": "a test's secret"}
FLAGS = ("--enable-prompt-tokens-details", "--allowed-origins", '["http://localhost"]')
BLOCK = 16
SHORT_CONTEXT = 512
fresh_seeds = itertools.count(1)


@dataclass
class Fleet:
    prefill: tuple
    decode: tuple
    reference: Engine

    def proxy(self, prefill=None, decode=None):
        return Proxy([p.url for p in prefill or self.prefill], [d.url for d in decode or self.decode], SECRET)

    @contextlib.contextmanager
    def moving(self, at_least, at_most=None):
        """The block must bring this many tokens' KV from P to D."""
        before = [d.metric("ascend_kv_tokens_total", path="handoff") for d in self.decode]

        def moved():
            return sum(d.metric("ascend_kv_tokens_total", path="handoff") for d in self.decode) - sum(before)

        yield
        wait_until(lambda: moved() >= at_least, seconds=20)
        assert at_most is None or moved() <= at_most


def fresh_prompt(length):
    return random_prompt(length, seed=next(fresh_seeds))


def fresh_text():
    return f"{next(fresh_seeds)}: " + "Grüße aus 北京, said the keeper. " * 8


def is_idle(engine):
    names = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    return not any(engine.metric(name) for name in (*names, "ascend_kv_held_blocks"))


@pytest.fixture(scope="module")
def fleet():
    def engine(connector, role, *flags, **env):
        # Offers outlast the tests, so that blocks can only return by being released.
        config = {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": {"offer_seconds": 3600}}
        return Engine("gqa", config, *FLAGS, *flags, env=SECRET | env)

    stateful = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    engines = start_all(
        engine("AscendKVLayerwiseConnector", "kv_producer"),
        engine("AscendKVPullConnector", "kv_producer", "--max-model-len", SHORT_CONTEXT),
        engine("AscendKVLayerwiseConnector", "kv_consumer", "--max-model-len", SHORT_CONTEXT, **stateful),
        engine("AscendKVPullConnector", "kv_consumer", **stateful),
        Engine("gqa", None, *FLAGS, env=stateful),
    )
    yield Fleet(engines[:2], engines[2:4], engines[4])
    for one in engines:
        one.stop()


@pytest.fixture(scope="module")
def proxy(fleet):
    with fleet.proxy() as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def everything_is_released(fleet, proxy):
    yield
    for engine in (*fleet.prefill, *fleet.decode):
        if engine.returncode is None:
            wait_until(lambda engine=engine: is_idle(engine), seconds=60)
    wait_until(lambda: not proxy.metric("ascend_kv_proxy_engine_load"))
    assert proxy.metric("ascend_kv_proxy_open_transfers") == 0


@contextlib.contextmanager
def frozen(*engines, scheduler_only=False):
    servers = [psutil.Process(engine.pid) for engine in engines]
    processes = [child for server in servers for child in server.children(recursive=True)]
    processes += [] if scheduler_only else servers
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_every_sample_of_every_prompt_gets_its_own_kv(fleet, proxy):
    first, second = fresh_prompt(70), fresh_prompt(70)
    request = {"prompt": [first, second, first, fresh_prompt(33)], "n": 3, "temperature": 1.0, "seed": 7}
    with fleet.moving(at_least=69 + 69 + 32):
        answer = complete(proxy.url, **request)
    assert len({choice["text"] for choice in answer["choices"]}) == 9
    assert_same_answer(answer, complete(fleet.reference.url, **request))
    assert "kv_transfer_params" not in answer


def test_requests_that_share_an_id_stay_apart(fleet, proxy):
    prompts = [fresh_prompt(50) for _ in range(8)]
    with fleet.moving(8 * 49, 8 * 49), ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda prompt: complete(proxy.url, prompt, headers={"X-Request-Id": "one"}), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same_answer(answer, complete(fleet.reference.url, prompt))
    for engine in (*fleet.prefill, *fleet.decode):
        assert proxy.metric("ascend_kv_proxy_engine_requests_total", engine=engine.url) > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pair", [0, 1], ids=["D refuses what P has prefilled", "P refuses what D awaits"])
def test_a_refusal_reaches_the_client_and_releases_the_other_side(fleet, pair, stream):
    p, d = fleet.prefill[pair], fleet.decode[pair]
    refuser, other, sign = (d, p, "ascend_kv_held_blocks") if pair == 0 else (p, d, "vllm:num_requests_waiting")
    with fleet.proxy([p], [d]) as proxy, ThreadPoolExecutor() as pool:
        wait_until(lambda: proxy.metric("ascend_kv_proxy_engine_up") == 2)  # A frozen engine could not be identified.
        with frozen(refuser):
            request = pool.submit(complete, proxy.url, fresh_prompt(SHORT_CONTEXT + 1), stream=stream)
            wait_until(lambda: other.metric(sign) > 0)
        error = request.exception()
        assert isinstance(error, urllib.error.HTTPError) and error.code == 400
        assert str(SHORT_CONTEXT) in json.loads(error.msg)["error"]["message"]
        wait_until(lambda: is_idle(other), seconds=60)
        assert other.metric("ascend_kv_expired_leases_total") == 0


def test_usage_shows_ps_cache_hits(fleet, proxy):
    client, prompt = client_of(proxy), fresh_prompt(10 * BLOCK)
    with fleet.moving(len(prompt) - 1, len(prompt) - 1):
        cold = client.completions.create(model=fleet.reference.model, prompt=prompt, max_tokens=2)
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    with fleet.moving(at_least=50):
        *_, last = client.completions.create(
            model=fleet.reference.model,
            prompt=prompt + fresh_prompt(51),
            max_tokens=2,
            stream=True,
            stream_options={"include_usage": True},
        )
    assert last.usage.prompt_tokens_details.cached_tokens == len(prompt)


def test_cancelled_streams_stop_the_engines(fleet, proxy):
    def generated():
        return sum(d.metric("vllm:generation_tokens_total") for d in fleet.decode)

    before, request = generated(), {"model": fleet.reference.model, "max_tokens": 400, "stream": True}
    for _ in range(4):
        prompt = fresh_prompt(100)
        with client_of(proxy).completions.create(prompt=prompt, extra_body={"ignore_eos": True}, **request) as stream:
            next(stream)
    wait_until(lambda: all(map(is_idle, fleet.decode)))
    assert generated() - before < 4 * 400
    assert proxy.metric("ascend_kv_proxy_requests_total", status="499") > 0


def test_openai_chat(fleet, proxy):
    (model,) = client_of(proxy).models.list()
    messages = [{"role": "user", "content": fresh_text()}]
    request = {"model": model.id, "messages": messages, "max_tokens": 40, "temperature": 0, "logprobs": True}
    expected = client_of(fleet.reference).chat.completions.create(**request)
    with fleet.moving(at_least=expected.usage.prompt_tokens - 4 * BLOCK):
        chunks = [chunk.choices[0] for chunk in client_of(proxy).chat.completions.create(**request, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == expected.choices[0].message.content
    logprobs = [entry.logprob for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    assert logprobs == pytest.approx([entry.logprob for entry in expected.choices[0].logprobs.content], abs=1e-3)
    assert client_of(proxy).chat.completions.create(**request).choices[0].message == expected.choices[0].message


def test_openai_responses(fleet, proxy):
    common, text = {"model": fleet.reference.model, "max_output_tokens": 8, "temperature": 0}, fresh_text()
    ours, theirs = client_of(proxy).responses, client_of(fleet.reference).responses
    expected = theirs.create(input=text, **common)
    with fleet.moving(at_least=expected.usage.input_tokens - 4 * BLOCK):
        *_, last = ours.create(input=text, stream=True, **common)
    assert last.response.output_text == expected.output_text
    assert last.response.usage.input_tokens_details.cached_tokens <= 4 * BLOCK
    assert ours.retrieve(last.response.id).output_text == expected.output_text
    follow_up = theirs.create(input="And then?", previous_response_id=expected.id, **common)
    for _ in fleet.decode:
        answer = ours.create(input="And then?", previous_response_id=last.response.id, **common)
        assert answer.output_text == follow_up.output_text


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_messages(fleet, proxy, stream):
    def ask(server):
        messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
        counted = messages.count_tokens(**question).input_tokens
        options = {"max_tokens": 12, "extra_body": {"temperature": 0}}
        if stream:
            events = [event.to_dict() for event in messages.create(**question, **options, stream=True)]
            text = "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta")
            return counted, text, events[0]["message"]["usage"], events[-2:]
        return counted, messages.create(**question, **options).to_dict() | {"id": None}

    question = {"model": fleet.reference.model, "messages": [{"role": "user", "content": fresh_text()}]}
    question["system"] = fresh_text()
    expected = ask(fleet.reference)
    with fleet.moving(at_least=expected[0] - BLOCK):
        assert ask(proxy) == expected


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_usage_equals_a_lone_engines_in_every_turn(fleet, proxy, route):
    def usage(server, text):
        messages = [{"role": "user", "content": text}]
        body = {"completions": {"prompt": text}, "responses": {"input": text}}.get(route, {"messages": messages})
        body |= {"max_output_tokens" if route == "responses" else "max_tokens": 1, "cache_salt": opening[:8]}
        return post(f"{server.url}/v1/{route}", {"model": fleet.reference.model, "temperature": 0, **body})["usage"]

    opening = fresh_text()
    with fleet.moving(at_least=100):
        for text in (opening, opening + fresh_text()):
            assert usage(proxy, text) == usage(fleet.reference, text)


def test_a_second_turn_moves_only_what_is_new(fleet, proxy):
    opening, more = fresh_prompt(25 * BLOCK), fresh_prompt(66)
    with fleet.moving(len(opening) - 1, len(opening) - 1):
        complete(proxy.url, opening)
    with fleet.moving(65, 65):
        assert_same_answer(complete(proxy.url, opening + more), complete(fleet.reference.url, opening + more))


def test_stateless_routes_and_preflights_equal_an_engines(fleet, proxy):
    def ask(server, method, route, body=None):
        headers = {"Content-Type": "application/json", "Origin": "http://localhost"}
        headers |= {"Access-Control-Request-Method": "POST"} if method == "OPTIONS" else {}
        data = body and json.dumps(body).encode()
        with urllib.request.urlopen(urllib.request.Request(server.url + route, data, headers, method=method)) as reply:
            return reply.read().split(b'"max_model_len"')[0], reply.headers["Access-Control-Allow-Origin"]

    for request in [
        ("POST", "/tokenize", {"prompt": fresh_text()}),
        ("POST", "/detokenize", {"tokens": fresh_prompt(9)}),
        ("GET", "/version"),
        ("OPTIONS", "/v1/messages"),
    ]:
        assert ask(proxy, *request) == ask(fleet.reference, *request)


def test_one_id_is_in_the_reply_and_in_three_logs(fleet, proxy):
    responses = client_of(proxy).responses.with_raw_response
    request_id = responses.create(model=fleet.reference.model, input=fresh_text(), max_output_tokens=2).request_id
    for logs in ([proxy], fleet.prefill, fleet.decode):
        wait_until(lambda logs=logs: any(f"id={request_id!r}" in each.log() for each in logs), seconds=20)


def test_a_stored_response_does_not_reveal_its_transfer(fleet, proxy):
    responses = client_of(proxy).responses
    created = responses.create(model=fleet.reference.model, input=fresh_text(), max_output_tokens=2)
    assert "kv_transfer_params" not in created.to_json() + responses.retrieve(created.id).to_json()


@pytest.mark.parametrize("fields", [{"echo": True}, {"use_beam_search": True, "n": 2, "max_tokens": 3}], ids=str)
def test_requests_that_need_one_engine(fleet, proxy, fields):
    prompt = fresh_prompt(40)
    answer, expected = (complete(server.url, prompt, **fields)["choices"] for server in (proxy, fleet.reference))
    assert [choice["text"] for choice in answer] == [choice["text"] for choice in expected]
    for ours, theirs in zip(answer, expected, strict=True):
        assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs["logprobs"]["token_logprobs"], abs=1e-3)


@pytest.mark.full
def test_vllm_bench_serve(fleet, proxy, tmp_path):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--base-url", proxy.url]
    command += ["--model", fleet.reference.model, "--dataset-name", "random", "--num-prompts", "32", "--ignore-eos"]
    command += ["--random-input-len", "128", "--random-output-len", "8", "--save-result"]
    with fleet.moving(at_least=32 * 100):
        subprocess.run(["env", "ASCEND_KV_CPU=paged", *command], cwd=tmp_path, check=True, timeout=600)
    result = json.loads(next(tmp_path.glob("*.json")).read_text())
    assert (result["completed"], result["total_output_tokens"]) == (32, 32 * 8)


@pytest.mark.parametrize("scheduler_only", [False, pytest.param(True, marks=pytest.mark.full)])
def test_frozen_engines_are_replaced_and_readmitted(fleet, proxy, scheduler_only):
    def check_a_burst():
        prompts = [fresh_prompt(60) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda prompt: complete(proxy.url, prompt), prompts))
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_same_answer(answer, complete(fleet.reference.url, prompt))

    for _ in range(2):
        check_a_burst()
    with fleet.moving(at_least=4 * 59), frozen(fleet.prefill[0], fleet.decode[1], scheduler_only=scheduler_only):
        check_a_burst()
        wait_until(lambda: proxy.metric("ascend_kv_proxy_engine_up") == 2)
    wait_until(lambda: proxy.metric("ascend_kv_proxy_engine_up") == 4)


def test_killed_prefill_engines_are_replaced_until_ds_policy_decides(fleet):
    """This one comes last, since it leaves no prefill engine."""
    first, second = fleet.prefill
    prompt = fresh_prompt(100)
    with fleet.proxy() as proxy, ThreadPoolExecutor() as pool:
        wait_until(lambda: proxy.metric("ascend_kv_proxy_engine_up") == 4)
        with fleet.moving(99, 99):
            first.signal(signal.SIGSTOP)
            request = pool.submit(complete, proxy.url, prompt)
            wait_until(lambda: proxy.metric("ascend_kv_proxy_engine_load", engine=first.url))
            first.stop()
            assert_same_answer(request.result(), complete(fleet.reference.url, prompt))
        second.stop()
        with pytest.raises(urllib.error.HTTPError) as error:
            complete(proxy.url, fresh_prompt(100))
        assert error.value.code == 503 and "No prefill engine" in error.value.msg and second.url in error.value.msg
