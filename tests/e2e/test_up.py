import re
import signal
import sys

import pytest

from harness.serving.engines import DEFAULT_FLAGS, Engine, assert_same_answer, complete, free_port, random_prompt
from harness.serving.models import model_path
from harness.serving.processes import Command, wait_until
from harness.serving.proxy import metric_at

pytestmark = pytest.mark.full

UP = (sys.executable, "-m", "vllm_ascend_kv.cli", "up")
ON_CPU = {"ASCEND_KV_CPU": "paged"}


def test_up_restarts_a_killed_engine_whose_prefixes_survive_in_the_pool():
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    pool = ("--pool", "--pool-size=256MiB", '--store-options={"host_size": "64MiB", "lookup_seconds": 30}')
    with (
        Command(*UP, model_path("gqa"), f"--port={port}", *pool, *DEFAULT_FLAGS, env=ON_CPU) as up,
        Engine("gqa") as alone,
    ):
        up.wait_for_output("Ready:")
        prefill_url, decode_url = re.search(r"--prefill (\S+) --decode (\S+)", up.output()).groups()

        def check_a_handoff(prompt):
            before = metric_at(decode_url, "ascend_kv_tokens_total", path="handoff")
            assert_same_answer(complete(url, prompt), complete(alone.url, prompt))
            wait_until(lambda: metric_at(decode_url, "ascend_kv_tokens_total", path="handoff") == before + 99)

        check_a_handoff(random_prompt(100, seed=1))
        wait_until(lambda: metric_at(prefill_url, "ascend_kv_saved_tokens_total", path="pool") == 96)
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


def test_a_flag_that_vllm_refuses_ends_everything_with_its_message():
    with Command(*UP, model_path("gqa"), f"--port={free_port()}", "--no-such-flag", env=ON_CPU) as up:
        assert up.process.wait(600) == 1
        assert "unrecognized arguments: --no-such-flag" in up.output()
        assert not up.processes()
