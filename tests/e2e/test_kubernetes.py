"""Runs the commands of the manifests in kubernetes/ as processes, on the CPU platform and over loopback."""

import contextlib
import os
import re
import signal
import sys
import urllib.request
from pathlib import Path

import pytest

from harness.serving.engines import DEFAULT_ENV, DEFAULT_FLAGS, Engine, assert_same_answer, complete, free_port
from harness.serving.evidence import fresh_prompt
from harness.serving.models import model_path
from harness.serving.processes import Command, wait_until
from harness.serving.proxy import metric_at
from tests.support.manifests import Pod

pytestmark = pytest.mark.full


def test_the_manifests_commands_pass_their_probes_hand_off_and_stop_on_sigterm():
    pods = {name: Pod(name) for name in ("pool", "prefill", "decode", "proxy")}
    ports = {name: {str(port): str(free_port()) for port in (8000, 8001, 8002, 9003, 50051)} for name in pods}

    def on_this_host(name, argument):
        argument = re.sub(r"(?<=port=)\d+", lambda match: ports[name][match[0]], argument)
        argument = re.sub(r"\b(\w+):(8000|50051)", lambda match: f"127.0.0.1:{ports[match[1]][match[2]]}", argument)
        argument = argument.replace("0.0.0.0", "127.0.0.1").replace("/models/Qwen3-8B", model_path("gqa"))
        return re.sub(r"\d+GiB", "64MiB", argument)

    def url_of(name, port="http"):
        return f"http://127.0.0.1:{ports[name][str(pods[name].ports[port])]}"

    def passes(name, probe):
        with contextlib.suppress(OSError), urllib.request.urlopen(url_of(name, probe["port"]) + probe["path"]):
            return True

    with contextlib.ExitStack() as stack:
        alone, commands = stack.enter_context(Engine("gqa")), {}
        for name, pod in pods.items():
            arguments = [on_this_host(name, argument) for argument in pod.args]
            arguments += DEFAULT_FLAGS if pod.args[0] == "vllm" else ()
            env = DEFAULT_ENV | pod.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
            commands[name] = stack.enter_context(Command(*arguments, env=env))
            if name == "pool":
                commands[name].wait_for_output("The pool is ready")
        for name, pod in pods.items():
            for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
                if probe := pod.container[kind].get("httpGet"):
                    wait_until(lambda name=name, probe=probe: passes(name, probe), seconds=600)

        prompt = fresh_prompt(100)
        assert_same_answer(complete(url_of("proxy"), prompt, model="Qwen3-8B"), complete(alone.url, prompt))
        wait_until(lambda: metric_at(url_of("decode"), "ascend_kv_tokens_total", path="handoff") == 99)
        wait_until(lambda: metric_at(url_of("prefill"), "ascend_kv_saved_tokens_total", path="pool") == 96)

        for name in reversed(pods):  # When idle, none takes its whole time to drain.
            commands[name].process.send_signal(signal.SIGTERM)
            assert commands[name].process.wait(60) == 0, name
