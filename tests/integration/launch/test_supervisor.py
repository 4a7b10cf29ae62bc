import signal
import sys

import pytest

from harness.serving.processes import Command, wait_until
from vllm_ascend_kv.launch.supervisor import LaunchError, Service, Supervisor

# Like vLLM, the service has a worker that would outlive it. This one also ignores SIGTERM.
SUPERVISE = """
import sys
from vllm_ascend_kv.launch.supervisor import Service, Supervisor

with Supervisor(lambda service, line: print(line, flush=True)) as supervisor:
    port = supervisor.reserve_port()
    script = f"(trap '' TERM; exec sleep 600) & exec {sys.executable} -m http.server -b 127.0.0.1 {port}"
    supervisor.start(Service("web", ["sh", "-c", script], port, health_route="/"))
    supervisor.wait_until_ready()
    print("all ready", flush=True)
    supervisor.restart_forever(lambda message: print(message, flush=True))
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_supervisor(ending, tmp_path):
    with Command(sys.executable, "-c", SUPERVISE, cwd=tmp_path) as command:
        command.wait_for_output("all ready")
        assert len(command.processes()) == 4  # With the guard.
        command.process.send_signal(ending)
        wait_until(lambda: not command.processes())


def test_a_dead_service_is_cleared_away_and_restarted(tmp_path):
    with Command(sys.executable, "-c", SUPERVISE, cwd=tmp_path) as command:
        command.wait_for_output("all ready")
        first_run = [process for process in command.processes() if process.pid != command.process.pid]
        next(process for process in first_run if "http.server" in process.cmdline()).kill()
        command.wait_for_output("web was killed by signal 9")
        command.wait_for_output("Serving HTTP", count=2)
        assert not set(first_run) & set(command.processes())


def test_a_service_that_cannot_start_stops_the_others_and_is_quoted():
    with pytest.raises(LaunchError, match=r"(?s)300.*bad exited with status 3.*gone"), Supervisor() as supervisor:
        supervisor.start(Service("good", ["sleep", "600"], supervisor.reserve_port()))
        supervisor.start(Service("bad", ["sh", "-c", "echo OSError: gone; seq 300; exit 3"], supervisor.reserve_port()))
        supervisor.wait_until_ready()
    assert supervisor.children[0].process.returncode == -signal.SIGKILL
