import signal
import socket
import sys
from types import SimpleNamespace

import pytest

from harness.serving.engines import free_port
from harness.serving.pool import PoolServers
from harness.serving.processes import Command, wait_until
from tests.support.store.pool_command import flags_for, invoke
from vllm_ascend_kv.cli import pool as pool_command
from vllm_ascend_kv.launch.supervisor import Supervisor
from vllm_ascend_kv.store.pool.master import master_answers

COMMAND = (sys.executable, "-m", "vllm_ascend_kv.cli", "pool", "--size", "16MiB")


@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.full)])
def test_the_master_ends_with_the_command(ending):
    with Command(*COMMAND, "--port", str(port := free_port())) as command:
        command.wait_for_output("The pool is ready")
        assert master_answers(f"127.0.0.1:{port}")
        assert "segment 127.0.0.1:" in invoke("usage", "--master", f"127.0.0.1:{port}")
        command.processes()
        command.process.send_signal(ending)
        assert command.process.wait(60) == (0 if ending == signal.SIGTERM else -ending)
        wait_until(lambda: not command.processes())


def test_the_lease_is_ten_seconds_on_every_release(monkeypatch):
    """Runs the command line that `pool` gives the master, which logs its settings."""
    started = []

    def start(supervisor, service):
        started.append(service.command)
        raise KeyboardInterrupt

    monkeypatch.setattr(Supervisor, "start", start)
    invoke("--port", free_port(), "--size", "0")
    with Command(*started[0], "--logtostderr") as master:
        master.wait_for_output("default_kv_lease_ttl=10000")


def test_a_metrics_port_that_could_not_be_noted_is_printed(monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(pool_command, "time", SimpleNamespace(sleep=interrupt))
    monkeypatch.setattr(pool_command, "METRICS_PORT_KEY", "")  # The master refuses an empty key.
    output = invoke("--port", free_port(), "--size", "16MiB", "--metrics-port", port := free_port())
    assert f"will need --metrics-port {port}" in output


def test_a_segment_joins_a_master_and_clear_spares_other_models():
    with PoolServers("16MB") as pool, Command(*COMMAND, "--join", pool.address) as command:
        command.wait_for_output("The pool is ready")
        assert len(pool.segments()) == 2
        client, spared = pool.client(), ["ascend-kv/1/v1.0-big/a", "ascend-kv/1/v1x0/a", "other"]
        for name in ("ascend-kv/1/v1.0/a", *spared):
            assert client.put(name, b"value") == 0
        assert invoke("clear", "v1.0", *flags_for(pool)) == "Removed 1 objects of model v1.0.\n"
        assert sorted(pool.names()) == spared


def test_mistakes_are_named(tmp_path):
    assert "'lots' is not a size" in invoke("--size", "lots")
    assert "HOST:PORT, not 'localhost'" in invoke("--join", "localhost")
    assert "pass this host's own address as --host" in invoke("--host", "0.0.0.0")
    assert "there is no NPU 0" in invoke("--device", "0")
    assert "no master answers" in invoke("usage", "--master", f"127.0.0.1:{free_port()}")
    assert "need each other" in invoke("--ssd", tmp_path)
    assert "need each other" in invoke("--ssd-size", "1GiB")
    assert "at least 16MiB, not 0" in invoke("--ssd", tmp_path, "--ssd-size", "0")
    assert "--size cannot be 0" in invoke("--ssd", tmp_path, "--ssd-size", "1GiB", "--size", "0")
    (tmp_path / "file").touch()
    assert "file/ascend-kv: Not a directory" in invoke("--ssd", tmp_path / "file", "--ssd-size", "1GiB")
    assert "etcd://HOST:PORT;HOST:PORT, not 'etcd://a,b'" in invoke("--etcd", "a,b")
    assert "To lend only" in invoke("--etcd", "127.0.0.1:1", "--join", "127.0.0.1:1")
    assert "etcd cannot be read" in invoke("usage", "--master", f"etcd://127.0.0.1:{free_port()}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in invoke("--port", taken.getsockname()[1])
