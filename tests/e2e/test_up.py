import re
import signal
import sys

import pytest

from tests.support.engines import DEFAULT_FLAGS, Engine, assert_same_answer, complete, free_port, random_prompt
from tests.support.models import model_path
from tests.support.processes import Command, wait_until
from tests.support.proxy import metric_at

pytestmark = pytest.mark.full

UP = (sys.executable, "-m", "vllm_ascend_kv.cli", "up")
ON_CPU = {"ASCEND_KV_CPU": "paged"}


def test_up_serves_restarts_a_killed_engine_and_leaves_nothing():
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with Command(*UP, model_path("gqa"), f"--port={port}", *DEFAULT_FLAGS, env=ON_CPU) as up, Engine("gqa") as alone:
        up.wait_for_output("Ready:")
        decode_url = re.search(r"--decode (\S+)", up.output())[1]

        def check_a_handoff(prompt):
            before = metric_at(decode_url, "ascend_kv_tokens_total", path="handoff")
            assert_same_answer(complete(url, prompt), complete(alone.url, prompt))
            wait_until(lambda: metric_at(decode_url, "ascend_kv_tokens_total", path="handoff") == before + 99)

        check_a_handoff(random_prompt(100, seed=1))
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

        up.process.send_signal(signal.SIGTERM)
        assert up.process.wait(120) == 0
        assert not up.processes()


def test_a_flag_that_vllm_refuses_ends_everything_with_its_message():
    with Command(*UP, model_path("gqa"), f"--port={free_port()}", "--no-such-flag", env=ON_CPU) as up:
        assert up.process.wait(600) == 1
        assert "unrecognized arguments: --no-such-flag" in up.output()
        assert not up.processes()
