"""Real engines are replaced, shut down and broken behind the proxy while clients keep asking."""

import collections
import contextlib
import itertools
import json
import os
import signal
import threading
import time
import urllib.error
import urllib.request
import uuid

import pytest

from harness.serving.engines import Engine, complete, post, random_prompt, start_all
from harness.serving.evidence import eventually, fresh_prompt, handoff_config, loaded_tokens
from harness.serving.models import model_path
from harness.serving.proxy import Proxy
from tests.support.models.adapters import write_adapter
from vllm_ascend_kv.proxy.metrics import OUTCOMES

pytestmark = [pytest.mark.full, pytest.mark.both_vllms]

ENV = {"ASCEND_KV_SECRET": "a test's secret", "ASCEND_KV_ADMIN_TOKEN": "a test's token"}
UNCHECKED = "--disable-log-stats"  # The proxy then cannot see the engine's connector or weights.
MESSAGE = {"messages": [{"role": "user", "content": "List the boats in the harbour."}], "max_tokens": 5}
GRACEFUL = ("--shutdown-timeout", 120)
ROLES = {"prefill": "producer", "decode": "consumer"}
CLIENTS, ANSWER_TOKENS = 6, 16


def engine(role, *flags, weights=0, port=None, policy="fail", env=None):
    config = handoff_config(ROLES[role], policy=policy) if role else None
    path = model_path("gqa", seed=weights)
    return Engine(path, config, "--served-model-name", "m", *flags, env=ENV | (env or {}), port=port)


@contextlib.contextmanager
def serving(prefill, decode, *args):
    """The lists may change; what they hold at the end is stopped."""
    try:
        start_all(*prefill, *decode)
        with Proxy([p.url for p in prefill], [d.url for d in decode], ENV, ["--admin-port=0", *args]) as proxy:
            for each in prefill + decode:
                eventually(lambda each=each: state_of(proxy, each) == "up")
            yield proxy
    finally:
        for each in prefill + decode:
            each.stop()


def admin(proxy, route, body):
    return post(proxy.admin_url + route, body, {"Authorization": f"Bearer {ENV['ASCEND_KV_ADMIN_TOKEN']}"})


def listing(proxy, of):
    with urllib.request.urlopen(f"{proxy.url}/status") as response:
        return next((each for each in json.load(response)["instances"] if each["url"] == of.url), {})


def state_of(proxy, of):
    return listing(proxy, of).get("state")


def outcomes(proxy):
    counts = {outcome: proxy.metric("ascend_kv_proxy_handoffs_total", outcome=outcome) for outcome in OUTCOMES}
    return {outcome: count for outcome, count in counts.items() if count}


def events_of(url, route, body):
    """The events of a stream, or the one document of an answer that is not streamed."""
    data = json.dumps({"model": "m", "temperature": 0, **body}).encode()
    request = urllib.request.Request(url + route, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as response:
        if not body.get("stream"):
            yield json.load(response)
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def ask(url, number, stream):
    """The text of an answer and why it ended. Odd questions are token ids, and even ones messages."""
    body = {"max_tokens": ANSWER_TOKENS, "stream": stream}
    if number % 2:  # The salt makes P compute and D load the whole prompt each time.
        body |= {"prompt": random_prompt(150, number), "cache_salt": uuid.uuid4().hex}
        choices = [each["choices"][0] for each in events_of(url, "/v1/completions", body)]
        return "".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]
    body["messages"] = [{"role": "user", "content": f"{number}: List the boats in the harbour. " * 12}]
    events = list(events_of(url, "/v1/messages", body))
    if not stream:
        return events[0]["content"][0]["text"], events[0]["stop_reason"]
    deltas = [each["delta"] for each in events if "delta" in each]
    return "".join(delta.get("text", "") for delta in deltas), deltas[-1]["stop_reason"]


@pytest.fixture(scope="module")
def right_answers():
    """A lone engine's answer to each question, with the old weights and with the new."""
    with engine(None) as old, engine(None, weights=1) as new:
        return [[ask(lone.url, number, stream=False) for number in range(10)] for lone in (old, new)]


class Load:
    """Clients that ask without a pause, and sort the answers by the weights that give them."""

    def __init__(self, url, right_answers, streams):
        self.answers = collections.Counter()
        self.faults = []
        self.slowest = 0
        self._url, self._right = url, right_answers
        self._questions = itertools.cycle(itertools.product(range(10), streams))
        self._stop = threading.Event()
        self._clients = [threading.Thread(target=self._run) for _ in range(CLIENTS)]

    def _run(self):
        while not self._stop.is_set():
            (number, stream), start = next(self._questions), time.monotonic()
            try:
                answer = ask(self._url, number, stream)
                self.answers[[right[number] for right in self._right].index(answer)] += 1
            except Exception as error:
                self.faults.append((number, stream, error, getattr(error, "read", str)()))
                time.sleep(0.1)
            self.slowest = max(self.slowest, time.monotonic() - start)

    def __enter__(self):
        for client in self._clients:
            client.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for client in self._clients:
            client.join()


def is_busy_or_has_no_partner(listed):
    return listed["open_requests"] or listed["detail"]


@pytest.mark.parametrize(
    ("announced", "flags", "streams"),
    [
        pytest.param(True, (), (False, True), id="announced, with new weights"),
        pytest.param(False, GRACEFUL, (False, True), id="SIGTERM"),
        # By default vLLM drops its requests at SIGTERM, and only an answer that no client has seen can start again.
        pytest.param(False, (), (False,), id="SIGTERM without a shutdown timeout"),
    ],
)
def test_every_engine_is_replaced_under_load(right_answers, announced, flags, streams):
    fleet = {role: [engine(role, *flags) for _ in range(2)] for role in ROLES}
    with serving(*fleet.values()) as proxy:
        with Load(proxy.url, right_answers, streams) as load:
            for index, role in itertools.product(range(2), ROLES):
                old = fleet[role][index]
                eventually(lambda old=old: load.answers and is_busy_or_has_no_partner(listing(proxy, old)))
                if announced:
                    admin(proxy, "/instances/remove", {"type": role, "instances": f"127.0.0.1:{old.port}"})
                    eventually(lambda old=old: state_of(proxy, old) is None)
                os.kill(old.pid, signal.SIGTERM)
                eventually(lambda old=old: old.returncode is not None)
                old.stop()
                new = engine(role, *flags, weights=int(announced), port=None if announced else old.port)
                fleet[role][index] = new
                if announced:
                    admin(proxy, "/instances/add", {"type": role, "instances": [f"127.0.0.1:{new.port}"]})
                new.wait()
                eventually(lambda new=new: state_of(proxy, new) == "up")
            eventually(lambda: all(map(loaded_tokens, fleet["decode"])))
        seen = outcomes(proxy)
        print(f"Answers: {load.answers.total()}, the slowest in {load.slowest:.1f} s; attempts: {seen}")
        assert not load.faults
        assert seen.pop("paired") == load.answers.total() and set(seen) <= (set() if announced else {"failed"})
        assert set(load.answers) == ({0, 1} if announced else {0})


@pytest.mark.parametrize("flags", [GRACEFUL, ()], ids=["with a shutdown timeout", "without"])
def test_a_long_stream_at_sigterm_is_finished_or_ends_with_an_error(flags):
    """vLLM 0.23 answers no health check while it drains, here for longer than the proxy waits for one."""
    p, d = engine("prefill"), engine("decode", *flags, "--max-model-len", 4096)
    body = {"prompt": fresh_prompt(50), "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with serving([p], [d]) as proxy:
        events = events_of(proxy.url, "/v1/completions", body | {"stream_options": {"include_usage": True}})
        next(events)
        os.kill(d.pid, signal.SIGTERM)
        signalled = time.monotonic()
        *_, last = events
        print(f"The stream ended after {time.monotonic() - signalled:.1f} s")
        if flags:
            assert last["usage"]["completion_tokens"] == 2000
        else:
            assert last["error"]["code"] >= 500 and time.monotonic() < signalled + 30
        eventually(lambda: d.returncode is not None)


def test_a_d_that_fails_every_request_is_ejected_while_a_p_is_down():
    prefill, good = [engine("prefill"), engine("prefill")], engine("decode")
    with serving(prefill, [engine("decode", UNCHECKED, weights=1), good]) as proxy:
        prefill[1].stop()
        eventually(lambda: state_of(proxy, prefill[1]) == "down")
        for _ in range(40):
            complete(proxy.url, fresh_prompt(100), max_tokens=1)
        failed = outcomes(proxy)["failed"]
        assert "is ejected" in proxy.log() and 3 <= failed <= 8
        eventually(lambda: loaded_tokens(good) == 40 * 99)

        admin(proxy, "/instances/remove", {"type": "decode", "instances": good.url})
        with pytest.raises(urllib.error.HTTPError, match=r"503.*incompatible: weights differs"):
            complete(proxy.url, fresh_prompt(100))
        bodies = {"completions": {"prompt": "a b c"}, "responses": {"input": "a b c"}}
        for route, stream in itertools.product(
            ("completions", "chat/completions", "responses", "messages"), (False, True)
        ):
            with pytest.raises(urllib.error.HTTPError) as error:
                next(events_of(proxy.url, f"/v1/{route}", {**bodies.get(route, MESSAGE), "stream": stream}))
            assert error.value.code == 503 and b"weights differs" in error.value.read(), (route, stream)


def test_prompts_that_d_computes_are_counted():
    decode = [engine(None, UNCHECKED), engine("decode", UNCHECKED, weights=1, policy="recompute")]
    with serving([engine("prefill")], decode, "--no-decode-affinity") as proxy:
        for _ in decode:
            complete(proxy.url, fresh_prompt(100), max_tokens=200)  # P has long answered when D ends.
        assert outcomes(proxy) == {"unpaired": 1, "recomputed": 1}
        for name in ("prompt_tokens", "decode_computed_tokens"):
            assert proxy.metric(f"ascend_kv_proxy_{name}_total") == 200


def test_the_admin_port_reaches_every_engine(tmp_path):
    env = {"VLLM_SERVER_DEV_MODE": 1, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}
    p, d = (engine(role, "--enable-lora", "--max-lora-rank", 8, env=env) for role in ROLES)
    with serving([p], [d]) as proxy:
        admin(proxy, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": write_adapter(tmp_path, seed=1)})
        complete(proxy.url, prompt := fresh_prompt(100), model="a")
        eventually(lambda: not any(each.metric("vllm:kv_cache_usage_perc") for each in (p, d)))
        results = admin(proxy, "/reset_prefix_cache", {})["results"]
        assert [(each["url"], each["ok"]) for each in results] == [(p.url, True), (d.url, True)]
        complete(proxy.url, prompt, model="a")
        eventually(lambda: loaded_tokens(d) == 2 * 99)
        assert p.metric("vllm:prefix_cache_hits_total") == 0
        with pytest.raises(urllib.error.HTTPError, match=r"502.*404.*404"):
            admin(proxy, "/v1/unload_lora_adapter", {"lora_name": "unknown"})
