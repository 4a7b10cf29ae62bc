"""`ascend-kv pool` on a host whose NPUs belong to engines."""

import json
import os

import pytest

from harness.serving.engines import free_port
from tests.support.store.mooncake_ascend_store import ascend_host
from tests.support.store.pool_command import invoke
from vllm_ascend_kv.cli import pool as command

pytestmark = pytest.mark.emulated

ROCE = {"HCCL_INTRA_ROCE_ENABLE": "1"}


@pytest.fixture(autouse=True)
def ends_when_ready(monkeypatch):
    """The command's own master is the real one. An interrupt comes when the command first waits."""

    def interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "time", type("Clock", (), {"sleep": staticmethod(interrupt)}))


@pytest.mark.parametrize("flags", [(), ("--size", "0")])
def test_by_default_only_the_master_runs(flags):
    with ascend_host("A2", {}) as (host, _):
        output = invoke("--port", free_port(), "--metrics-port", free_port(), *flags)
        assert "The pool is ready, with no memory here" in output
        assert "usage` will need --metrics-port" in output
        assert not host.clients


@pytest.mark.parametrize(
    ("chip", "variables", "link"), [("A2", ROCE, "roce"), ("A3", {"ASCEND_ENABLE_USE_FABRIC_MEM": "1"}, "fabric")]
)
def test_it_lends_through_an_npu_that_an_engine_uses(chip, variables, link):
    theirs = {"ASCEND_GLOBAL_RESOURCE_CONFIG": '{"fabric_memory.max_capacity": 4}'}
    with ascend_host(chip, variables | theirs) as (host, _):
        host.taken_ports = {(npu, 16666) for npu in range(8)}
        assert "The pool is ready, with 2GiB here" in invoke("--join", host.master, "--device", 5, "--size", "2GiB")
        assert [(client.npu, client.link, client.lent) for client in host.clients] == [(5, link, 2 << 30)]
        assert json.loads(os.environ["ASCEND_GLOBAL_RESOURCE_CONFIG"])["fabric_memory.max_capacity"] == 4


def test_lending_names_what_it_needs():
    with ascend_host("A2", {}) as (host, _):
        assert "pass --device N" in invoke("--join", host.master)
        assert "pass --device N" in invoke("--port", free_port(), "--size", "1GiB")
        assert "there is no NPU 8" in invoke("--join", host.master, "--device", 8)
        assert "HCCL_INTRA_ROCE_ENABLE=1" in invoke("--join", host.master, "--device", 0)
        assert not host.clients
