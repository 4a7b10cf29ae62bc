import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.serving.engines import (
    DEFAULT_FLAGS,
    Engine,
    assert_same_answer,
    complete,
    free_port,
    random_prompt,
    token_ids,
)
from harness.serving.models import model_path
from harness.serving.processes import Command, wait_until
from harness.serving.proxy import metric_at

pytestmark = pytest.mark.full

UP = (sys.executable, "-m", "vllm_ascend_kv.cli", "up")
ON_CPU = {"ASCEND_KV_CPU": "paged"}


def status(*arguments, env=None):
    command = [sys.executable, "-m", "vllm_ascend_kv.cli", "status", *arguments]
    return subprocess.check_output(command, env=os.environ | (env or {}), text=True)


def instances(url):
    return json.loads(status(url, "--json"))[url]["instances"]


def test_up_restarts_a_killed_engine_whose_prefixes_survive_in_the_pool(tmp_path_factory):
    folder = {"TMPDIR": str(tmp_path_factory.mktemp("up"))}  # `status` then finds no other test's engines.
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    pool = ("--pool", "--pool-size=256MiB", '--store-options={"host_size": "64MiB", "lookup_seconds": 30}')
    with (
        Command(*UP, model_path("gqa"), f"--port={port}", *pool, *DEFAULT_FLAGS, env=ON_CPU | folder) as up,
        Engine("gqa") as alone,
    ):
        up.wait_for_output("Ready:")
        prefill_url, decode_url = re.search(r"--prefill (\S+) --decode (\S+)", up.output()).groups()
        wait_until(lambda: instances(prefill_url)[0]["counters"]["store"]["pool_up"], 30)

        def check_a_handoff(prompt):
            before = metric_at(decode_url, "ascend_kv_tokens_total", path="handoff")
            assert_same_answer(complete(url, prompt), complete(alone.url, prompt))
            wait_until(lambda: metric_at(decode_url, "ascend_kv_tokens_total", path="handoff") == before + 99)

        check_a_handoff(random_prompt(100, seed=1))
        wait_until(lambda: metric_at(prefill_url, "ascend_kv_saved_tokens_total", path="pool") == 96)
        p, d = (engine["counters"] for engine in instances(url))
        assert (p["store"]["pool"]["saved_tokens"], d["handoff_tokens"]) == (96, 99)
        assert instances(decode_url)[0]["type"] == "decode"
        print(everything := status(env=folder))
        assert url in everything and "Store of" in everything and everything.count("no transfers") == 2

        (prefill,) = (
            process
            for process in up.processes()
            if process.ppid() == up.process.pid and "kv_producer" in str(process.cmdline())
        )
        prefill.kill()
        up.wait_for_output("prefill-0 was killed")
        wait_until(lambda: metric_at(url, "ascend_kv_proxy_engine_up") == 1)
        wait_until(lambda: metric_at(url, "ascend_kv_proxy_engine_up") == 2, seconds=600)
        check_a_handoff(random_prompt(100, seed=2))
        known = random_prompt(130, seed=1)
        assert_same_answer(complete(url, known), complete(alone.url, known))
        wait_until(lambda: metric_at(prefill_url, "ascend_kv_tokens_total", path="pool") == 96)

        up.process.send_signal(signal.SIGTERM)
        assert up.process.wait(120) == 0
        wait_until(lambda: not up.processes())


def streamed(url, prompt, **fields):
    """Like `complete`, but as a stream, which must end properly."""
    body = {"prompt": prompt, "temperature": 0, "logprobs": 0, "ignore_eos": True, **fields}
    body |= {"return_tokens_as_token_ids": True, "stream": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=300) as response:
        *events, last = (line.removeprefix(b"data: ") for line in response.read().splitlines() if line)
    assert last == b"[DONE]"
    parts = [json.loads(event)["choices"][0]["logprobs"] for event in events]
    logprobs = {key: [each for part in parts for each in part[key]] for key in ("tokens", "token_logprobs")}
    return {"choices": [{"logprobs": logprobs}]}


@pytest.mark.timeout(1800)
def test_a_rolling_restart_under_load_brings_new_weights_and_loses_no_request(tmp_path):
    prompts, length = [random_prompt(100, seed) for seed in range(8)], 48
    expected = {}
    for seed, weights in enumerate(("old", "new")):
        with Engine(model_path("gqa", seed)) as alone:
            expected[weights] = [complete(alone.url, prompt, max_tokens=length) for prompt in prompts]
    (model := tmp_path / "model").symlink_to(model_path("gqa", 0))
    port = free_port()
    url, is_over, salts = f"http://127.0.0.1:{port}", threading.Event(), itertools.count()

    def weights_of_an_answer(number, ask):
        index = number % len(prompts)
        answer = ask(url, prompts[index], max_tokens=length, cache_salt=str(number))  # No prefix cache helps D.
        weights = "old" if token_ids(answer) == token_ids(expected["old"][index]) else "new"
        assert_same_answer(answer, expected[weights][index])
        return weights

    def client(ask):
        seen = []
        while not is_over.wait(0.2):
            seen.append(weights_of_an_answer(next(salts), ask))
        return seen

    with Command(*UP, model, f"--port={port}", "--prefill=2", "--decode=2", *DEFAULT_FLAGS, env=ON_CPU) as up:
        up.wait_for_output("Ready:")
        with ThreadPoolExecutor(4) as threads:
            clients = [threads.submit(client, ask) for ask in (complete, streamed) * 2]
            try:
                model.unlink()
                model.symlink_to(model_path("gqa", 1))
                up.process.send_signal(signal.SIGUSR1)
                wait_until(lambda: "restart: done" in up.output() or any(each.done() for each in clients), 1200)
            finally:
                is_over.set()
        seen = Counter(weights for each in clients for weights in each.result())
        print(seen)
        assert seen["old"] and seen["new"]
        assert re.findall(r"draining (\S+)\.", up.output()) == ["prefill-0", "decode-0", "prefill-1", "decode-1"]
        assert up.output().count("exited with status 0") == 4
        assert {weights_of_an_answer(next(salts), complete) for _ in prompts} == {"new"}
        # Each request was handed off, at its first attempt.
        handoffs = "ascend_kv_proxy_handoffs_total"
        assert metric_at(url, handoffs, outcome="paired") == metric_at(url, handoffs) == seen.total() + len(prompts)

        def loaded_tokens():
            return sum(engine["counters"]["handoff_tokens"] for engine in instances(url))

        wait_until(lambda: loaded_tokens() == 99 * (seen["new"] + len(prompts)), 30)


def test_a_flag_that_vllm_refuses_ends_everything_with_its_message():
    with Command(*UP, model_path("gqa"), f"--port={free_port()}", "--no-such-flag", env=ON_CPU) as up:
        assert up.process.wait(600) == 1
        assert "unrecognized arguments: --no-such-flag" in up.output()
        assert not up.processes()
