"""Mooncake's own rules and traps."""

import os
import socket
import threading
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from tests.support.store.old_mooncake import not_on_old_mooncake
from tests.support.transport.movers import CACHE, PATIENCE, PeerProcess, Side, device_for, eventually, shuffled
from tests.support.transport.remote_memory import in_thread
from vllm_ascend_kv.control.addresses import join_address, split_address
from vllm_ascend_kv.memory.plan import Plan, Region
from vllm_ascend_kv.transport import hixl, mooncake_engine, reader

TCP, ASCEND, MIB = "mooncake/cpu", "mooncake/stand-in", 1 << 20


@pytest.fixture
def side():
    with device_for(TCP) as device, Side(TCP, device) as side:
        yield side


@pytest.fixture
def engine():
    with device_for(ASCEND) as device:
        yield mooncake_engine.shared_engine("127.0.0.1", device)


def test_the_users_variables_are_respected(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MC_TCP_STATUS_TIMEOUT_SEC": "77"})
    mooncake_engine.prepare_environment()
    assert os.environ["MC_TCP_STATUS_TIMEOUT_SEC"] == "77"
    assert os.environ["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] == "65535"


def test_more_runs_than_mooncakes_queue_holds(side):
    plans = [shuffled(4096, 8192, at=at) for at in range(0, CACHE // 2, 8192)]
    with PeerProcess(TCP) as peer:
        reads = [side.read(peer, [plan]) for plan in plans]
        assert {read.result(PATIENCE) for read in reads} == {None}
        assert side.holds(peer, plans)


def relay(listener, behind):
    def pump(source, target):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)

    while True:
        with listener.accept()[0] as client, socket.create_connection(split_address(behind.address)) as server:
            in_thread(lambda client=client, server=server: pump(client, server))
            pump(server, client)


def test_a_peer_restarted_under_the_same_name_is_read_at_once(side):
    """Mooncake picks its ports at random, so a relay gives every process the same handshake port."""
    plans, behind = [shuffled(MIB, CACHE)], SimpleNamespace()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_thread(lambda: relay(listener, behind))
        for seed in (1, 2, 1):
            with PeerProcess(TCP, seed) as peer:
                behind.address = peer.endpoint.address
                peer.endpoint = msgspec.structs.replace(peer.endpoint, address=join_address(*listener.getsockname()))
                assert side.read(peer, plans).result(PATIENCE) is None
                assert side.holds(peer, plans)
                peer.kill()
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.full
@not_on_old_mooncake("keeps no TCP connection between reads")
def test_a_peer_is_read_at_once_on_the_data_port_of_a_dead_one():
    """Each peer takes both ports of the range, so one of three has the data port of an earlier one."""

    def are_free(first):
        return not {first, first + 1} & {each.laddr.port for each in psutil.net_connections()}

    first = next(filter(are_free, range(18000, 19000)))
    ports, plans = {"MC_MIN_RPC_PORT": str(first), "MC_MAX_RPC_PORT": str(first + 1)}, [shuffled(MIB, CACHE)]
    for seed in (1, 2, 1):
        eventually(lambda: are_free(first))  # The kernel keeps a dead peer's connections for a minute.
        with PeerProcess(TCP, seed, environment=ports) as peer, device_for(TCP) as device, Side(TCP, device) as side:
            assert side.read(peer, plans).result(PATIENCE) is None
            assert side.holds(peer, plans)


def test_a_peer_is_read_at_the_address_of_a_dead_lender_of_the_pool(side):
    """The pool shares our engine, and reaches its lenders by their plain addresses."""
    plans, behind, raw = [shuffled(MIB, CACHE)], SimpleNamespace(), side.mover._transport._engine.raw
    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_thread(lambda: relay(listener, behind))
        address = join_address(*listener.getsockname())
        with PeerProcess(TCP) as lender:
            behind.address = lender.endpoint.address
            assert raw.batch_transfer_sync_read(address, [], [], []) == 0
            lender.kill()
        with PeerProcess(TCP) as peer:
            behind.address = peer.endpoint.address
            peer.endpoint = msgspec.structs.replace(peer.endpoint, address=address)
            assert side.read(peer, plans).result(PATIENCE) is None
        listener.shutdown(socket.SHUT_RDWR)


def test_a_link_opens_to_a_peer_that_has_unregistered_its_cache(side):
    """Each read that a peer refuses costs a lane a second, and opening a link takes over a hundred reads."""
    with Side(TCP, side.mover._worker.device) as other:
        endpoint = other.mover.endpoint
    side.mover._transport.connect(endpoint, lambda: None).close()


def test_an_address_that_the_peer_never_registered_is_a_clear_failure(side):
    with PeerProcess(TCP) as peer:
        assert side.read(peer, [shuffled(MIB, MIB).shifted(1 << 44, 0)]).result(PATIENCE).cause == "transport"
        assert side.read(peer, [shuffled(MIB, MIB)]).result(PATIENCE) is None


def test_a_poll_interval_that_passes_at_once_does_not_stall_the_reader(side, monkeypatch):
    monkeypatch.setattr(reader, "MAX_POLL_SECONDS", 1e-7)
    with PeerProcess(TCP) as peer:
        for _ in range(2000):
            assert side.read(peer, [Plan.of([0], [0], [8])]).result(PATIENCE) is None


@not_on_old_mooncake("keeps no TCP connection between reads")
def test_connections_to_dead_peers_do_not_pile_up(side):
    def half_closed():
        return sum(each.status == psutil.CONN_CLOSE_WAIT for each in psutil.Process().net_connections())

    side.mover._transport.idle_seconds, before = PATIENCE, half_closed()
    with PeerProcess(TCP) as peer:
        assert side.read(peer, [shuffled(4096, 4096)]).result(PATIENCE) is None
        peer.kill()
    eventually(lambda: half_closed() > before)
    side.mover._transport.idle_seconds = 0.01
    side.mover._readers[peer.endpoint.control].post(lambda: None)  # Wakes it, so that it sees the new limit.
    eventually(lambda: half_closed() <= before)


def test_an_idle_link_is_closed_and_made_again(side):
    side.mover._transport.idle_seconds = 0.002
    with PeerProcess(TCP) as peer:
        for turn in range(100):
            assert side.read(peer, [shuffled(4096, 4096)]).result(PATIENCE) is None
            time.sleep(turn * 40e-6)


@pytest.mark.emulated
def test_ascend_regions_are_aligned_merged_and_shared(engine):
    regions = [Region(2 * MIB + 64, MIB, True), Region(3 * MIB + 128, 2 * MIB, True), Region(8 * MIB, 1, True)]
    engine.register(regions)
    engine.register(regions[1:])
    assert engine.protocol == "ascend"
    assert engine.raw.ranges == {2 * MIB: 3 * MIB + 128, 8 * MIB: 1}
    engine.unregister(regions)
    assert len(engine.raw.ranges) == 2
    engine.unregister(regions[1:])
    assert not engine.raw.ranges


@pytest.mark.emulated
def test_too_many_ascend_regions_are_refused(engine):
    regions = [Region(n * 2 * MIB, MIB, True) for n in range(1, 258)]
    with pytest.raises(RuntimeError, match="256 memory regions, not 257"):
        engine.register(regions)
    engine.register(regions[1:])


@pytest.mark.emulated
def test_a_failed_registration_leaves_nothing_behind(engine):
    engine.register([Region(8 * MIB, MIB, True)])
    with pytest.raises(RuntimeError, match="could not register"):
        engine.register([Region(2 * MIB, MIB, True), Region(8 * MIB, 2 * MIB, True)])
    assert engine.raw.ranges == {8 * MIB: MIB}


@pytest.mark.emulated
def test_new_ascend_memory_is_refused_after_the_first_connection():
    with device_for(ASCEND) as device, Side(ASCEND, device) as side, PeerProcess(ASCEND) as peer:
        assert side.read(peer, [shuffled(MIB, MIB)]).result(PATIENCE) is None
        engine = mooncake_engine.shared_engine("127.0.0.1", device)
        engine.register([side.buffer.region])
        with pytest.raises(RuntimeError, match="after its first connection"):
            engine.register([Region(2 * MIB, MIB, True)])


@pytest.mark.emulated
def test_reads_that_wait_for_the_link_share_a_transfer_and_end_each_in_its_own_way(monkeypatch):
    plans = [shuffled(MIB, MIB, at=n * MIB) for n in range(12)]
    with device_for(ASCEND) as device, Side(ASCEND, device) as side, PeerProcess(ASCEND) as peer:
        raw, turns, sizes = mooncake_engine.shared_engine("127.0.0.1", device).raw, threading.Semaphore(0), []
        transfer = raw.batch_transfer_sync_read

        def gated(name, targets, sources, lengths):
            if lengths:
                sizes.append(len(lengths))
                assert turns.acquire(timeout=PATIENCE)
            return transfer(name, targets, sources, lengths)

        monkeypatch.setattr(raw, "batch_transfer_sync_read", gated)
        reads = [side.read(peer, [plan]) for plan in plans[:1]]
        eventually(lambda: sizes)
        reads += [side.read(peer, [plan]) for plan in plans[1:]]
        while sum(sizes) < len(plans):
            started = len(sizes)
            turns.release()
            eventually(lambda started=started: len(sizes) > started)
        assert sizes[-1] > 1
        reads[-1].read.cancel()
        with pytest.raises(TimeoutError):  # Its bytes are still to land.
            reads[-1].result(0.2)
        turns.release()
        assert reads[-1].result(PATIENCE).cause == "cancelled"
        assert [read.result(PATIENCE) for read in reads[:-1]] == [None] * (len(plans) - 1)
        assert side.holds(peer, plans)


@pytest.mark.emulated
@pytest.mark.parametrize("mode", ["", hixl.HIXL_CS_SETTING])
def test_a_dozen_connects_to_silent_peers_hold_up_no_other_read(mode):
    environment, plans = {hixl.MODE_VARIABLE: mode}, [shuffled(MIB, MIB)]
    with (
        device_for(ASCEND, environment=environment) as device,
        Side(ASCEND, device) as side,
        PeerProcess(ASCEND, environment=environment) as healthy,
    ):
        raw = mooncake_engine.shared_engine("127.0.0.1", device).raw
        if not mode:  # In the mode comm, first contacts do wait for each other.
            assert side.read(healthy, plans).result(PATIENCE) is None

        def read_from(name):
            device.enter_thread()
            return raw.batch_transfer_sync_read(name, [side.start], [0], [1])

        with ExitStack() as stack:
            silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(12)]
            names = {join_address(*listener.getsockname()) for listener in silent}
            stuck = [in_thread(partial(read_from, name)) for name in names]
            eventually(lambda: names <= raw.awaited)
            assert side.read(healthy, plans).result(PATIENCE) is None
            assert not any(read.done() for read in stuck)
        assert {read.result(PATIENCE) for read in stuck} == {-1}
