"""Masters that elect their leader in a real etcd. Mooncake 0.3.13 takes up to 30 s to end each of their clients."""

import contextlib
import signal
import time

import pytest

from harness.rig.engine import expected_output, run
from harness.rig.stores import serve, settle, store_engine, store_scheduler
from harness.serving.engines import free_port
from harness.serving.etcd import Etcd
from harness.serving.evidence import fresh_prompt
from harness.serving.pool import PoolCommand, patient_config
from harness.serving.processes import wait_until
from tests.support.store.pool_command import invoke
from vllm_ascend_kv.store.pool.master import CLUSTER_VARIABLE, live_master, master_answers

pytestmark = pytest.mark.full

B = 16


@pytest.fixture(scope="module")
def etcd():
    with Etcd() as server:
        yield server


@pytest.fixture
def address(etcd, monkeypatch, request):
    """Each test has a cluster of its own. The first has the default one."""
    monkeypatch.setenv(CLUSTER_VARIABLE, getattr(request, "param", request.node.originalname))
    return f"etcd://{etcd.address}"


def hits(writer, reader):
    serve(writer, prompt := fresh_prompt(2 * B + 1))
    return serve(reader, prompt) == (0, 2 * B)


def leader_of(address):
    with contextlib.suppress(OSError):
        return live_master(address)


def signal_all(command, number):
    for process in command.processes():
        process.send_signal(number)


@pytest.mark.parametrize(
    ("address", "ending"), [("", signal.SIGKILL), ("frozen", signal.SIGSTOP)], indirect=["address"]
)
def test_no_request_fails_when_the_leader_is_lost_under_load_and_hits_resume(address, ending):
    with (
        PoolCommand("--etcd", address, "--size", "64MiB") as leader,
        PoolCommand("--etcd", address, "--size", "64MiB") as standby,
        store_engine(patient_config(address, "producer")) as writer,
        store_engine(patient_config(address, "consumer", lookup_seconds=0.5)) as reader,
    ):
        assert live_master(address) == leader.address
        wait_until(lambda: hits(writer, reader))
        # In each round the reader is given what the writer had in the round before, while that writes more.
        written, requests, lost_at, hit_tokens = [], 0, None, 0
        while hit_tokens < 4 * 4 * B:
            prompts, before = [fresh_prompt(4 * B + 1) for _ in range(4)], reader.metric("tokens_total", "pool")
            has_new_leader = leader_of(address) == standby.address
            running = [*map(writer.submit, prompts), *map(reader.submit, written)]
            if written and not lost_at:
                run(writer, reader, until=lambda: running[0].num_output_tokens)  # noqa: B023
                signal_all(leader, ending)
                lost_at = time.monotonic()
            run(writer, reader)
            for request, prompt in zip(running, prompts + written, strict=True):
                assert list(request.output_token_ids) == expected_output(prompt, 3)
            if has_new_leader:
                hit_tokens += reader.metric("tokens_total", "pool") - before
            assert not lost_at or time.monotonic() < lost_at + 120, "hits did not resume"
            written, requests = prompts, requests + len(running)
        print(f"Hits resumed after {time.monotonic() - lost_at:.1f} s and {requests} requests.")
        assert writer.metric("pool_unavailable_steps_total") > 0
        settle(writer)
        settle(reader)
        flags = "--master", address, "--metrics-port", standby.metrics_port
        assert ", served as " in invoke("usage", *flags)
        assert invoke("clear", "--all", *flags).startswith("Removed ")


def test_engines_start_before_any_leader_and_beside_a_frozen_etcd(etcd, address):
    with contextlib.ExitStack() as stack:
        with pytest.raises(OSError, match="etcd knows no leader"):
            live_master(address)
        writer = stack.enter_context(store_engine(patient_config(address, "producer")))
        etcd.process.send_signal(signal.SIGSTOP)
        try:
            reader = stack.enter_context(store_engine(patient_config(address, "consumer")))
            assert not hits(writer, reader)
            assert store_scheduler(reader)._fetcher.finder.pool.client is None
        finally:
            etcd.process.send_signal(signal.SIGCONT)
        stack.enter_context(PoolCommand("--etcd", etcd.address, "--size", "64MiB"))
        wait_until(lambda: hits(writer, reader))
        assert master_answers(f"etcd://127.0.0.1:{free_port()};{etcd.address}")  # A dead member is passed over.
