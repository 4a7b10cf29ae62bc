import os
import signal
import sys

import pytest

from harness.serving.processes import Command, wait_until

pytestmark = pytest.mark.full


def demo(folder):
    env = {"ASCEND_KV_CPU": "paged", "COLUMNS": "200"}
    return Command(sys.executable, "-m", "vllm_ascend_kv.cli", "demo", env=env, cwd=folder)


def test_the_demo_passes_and_leaves_nothing(tmp_path):
    with demo(tmp_path) as command:
        command.wait_for_output("2. Ask")
        assert len(command.processes()) > 4
        assert command.process.wait(600) == 0
        assert "blue teapot" in command.output() and "All checks passed" in command.output()
        wait_until(lambda: not command.processes(), seconds=10)
        assert not any(tmp_path.iterdir())


def test_ctrl_c_leaves_nothing(tmp_path):
    with demo(tmp_path) as command:
        command.wait_for_output("2. Ask")
        assert len(command.processes()) > 4
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.process.wait(120) == 130
        wait_until(lambda: not command.processes(), seconds=10)
        assert "Traceback" not in command.output()
