"""What every transport must do, against a peer in another process."""

import time
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import numpy as np
import pytest

from tests.support.transport.movers import (
    CACHE,
    PAGE,
    PATIENCE,
    SETUPS,
    TENSOR,
    PeerProcess,
    Side,
    device_for,
    eventually,
    shuffled,
    unreliable_channels,
)
from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.memory.plan import Plan, Repeat
from vllm_ascend_kv.transport import mooncake_engine
from vllm_ascend_kv.transport.messages import Fetch

MIB = 1 << 20

# As from a higher TP: blocks that are whole on the peer become every other row of ours.
_BLOCKS = np.random.default_rng(0).permutation(24) * 512 << 10
FROM_A_HIGHER_TP = Plan(_BLOCKS[::-1].copy(), 2 * _BLOCKS, np.full(24, 8192), (Repeat(64, 8192, 16384),))

PLANS = {
    "whole blocks into head slices": [FROM_A_HIGHER_TP],
    "nothing": [Plan.of([], [], []), Plan.of([5], [5], [0])],
    "one byte": [Plan.of([CACHE - 1], [0], [1])],
    "small runs": [shuffled(4096, 8 * MIB)],
    "odd runs": [shuffled(1237, MIB, at=3)],
    "pages of every layer": [shuffled(PAGE, TENSOR)[:20].shifted(at, at) for at in range(0, CACHE, TENSOR)],
    "large runs": [shuffled(MIB, CACHE)],
    "a run larger than any slot": [Plan.of([7], [11], [CACHE - 11])],
    "mixed": [shuffled(512 << 10, 8 * MIB), shuffled(512, MIB, at=8 * MIB), shuffled(PAGE, MIB, at=9 * MIB)],
    "head slices": [Plan(np.arange(9) * PAGE, np.arange(9)[::-1] * PAGE, np.full(9, 256), (Repeat(64, 256, 1024),))],
    "an entry with repeats larger than any slot": [
        Plan(np.array([0]), np.array([0]), np.array([8192]), (Repeat(3, 8 * MIB, 8192), Repeat(500, 16384, 24576)))
    ],
}


@pytest.fixture(scope="module", params=SETUPS)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def device(setup):
    with device_for(setup) as device:
        yield device


@pytest.fixture(scope="module")
def peer(setup, device):
    with PeerProcess(setup) as peer:
        yield peer


@pytest.fixture
def new_side(setup, device):
    """On Ascend an engine takes no more memory once it has connected, so each side stands for a new process."""
    if device.kind == "npu":
        mooncake_engine._engines.clear()
    return lambda **options: Side(setup, device, **options)


@pytest.mark.parametrize("options", [{}, {"staging_size": "16MiB", "verify": True}], ids=["default", "small-verified"])
def test_plans_move_their_bytes_and_no_others(new_side, peer, options):
    with new_side(**options) as side:
        for name, plans in PLANS.items():
            side.buffer.tensor.zero_()
            assert side.read(peer, plans).result(PATIENCE) is None, name
            assert side.holds(peer, plans), name
        assert side.slots_in_use() == peer.ask("slots_in_use").answer() == 0


def test_over_mooncake_the_peer_packs_no_whole_blocks(setup, new_side, peer):
    with new_side() as side, patch.object(Fetch, "of", wraps=Fetch.of) as fetch:
        assert side.read(peer, [FROM_A_HIGHER_TP]).result(PATIENCE) is None
        assert fetch.called != setup.startswith("mooncake")


def test_cancelled_reads_of_whole_blocks_give_their_slots_back(new_side, peer):
    with new_side() as side:
        for delay in (0, 0.001, 0.002, 0.005, 0.01, 0.02):
            read = side.read(peer, [FROM_A_HIGHER_TP] * 4)
            time.sleep(delay)
            read.read.cancel()
            read.result(PATIENCE)
        assert side.read(peer, [FROM_A_HIGHER_TP]).result(PATIENCE) is None
        assert side.holds(peer, [FROM_A_HIGHER_TP])
        eventually(lambda: side.slots_in_use() == 0)


def test_many_reads_at_once_from_a_peer_with_less_staging(setup, new_side, peer):
    plans = [shuffled((4096, PAGE, 256 << 10)[n % 3], 512 << 10, at=n * 512 << 10, seed=n) for n in range(64)]
    with PeerProcess(setup, staging_size="4MiB") as small, new_side() as side:
        reads = [side.read((peer, small)[n % 2], [plan]) for n, plan in enumerate(plans)]
        assert [read.result(PATIENCE) for read in reads] == [None] * len(plans)
        assert side.holds(peer, plans)


def test_a_small_read_overtakes_a_huge_one(new_side, peer):
    with new_side() as side:
        order = []
        huge = side.read(peer, [shuffled(4096, CACHE - MIB)] * 4)
        small = side.read(peer, [shuffled(4096, PAGE, at=CACHE - MIB)])
        for name, read in (("huge", huge), ("small", small)):
            read.add_done_callback(lambda _, name=name: order.append(name))
        eventually(lambda: len(order) == 2)
        assert order == ["small", "huge"]


@pytest.mark.parametrize("run_bytes", [4096, MIB])
def test_nothing_lands_after_a_cancelled_read_has_ended(new_side, peer, run_bytes):
    with new_side() as side:
        read = side.read(peer, [shuffled(run_bytes, CACHE)] * 64)
        eventually(lambda: side.bytes()[::PAGE].any())
        read.read.cancel()
        read.read.cancel()
        assert read.result(PATIENCE).cause == "cancelled"
        side.buffer.tensor.zero_()
        later = [shuffled(4096, PAGE * 4)]
        assert side.read(peer, later).result(PATIENCE) is None
        eventually(lambda: side.slots_in_use() == peer.ask("slots_in_use").answer() == 0)
        assert side.holds(peer, later)


def test_closing_ends_every_read(new_side, peer):
    with new_side() as side:
        reads = [side.read(peer, [shuffled(size, CACHE)] * 64) for size in (4096, MIB)]
        eventually(lambda: side.bytes()[::PAGE].any())
    assert [read.result(0).cause for read in reads] == ["cancelled"] * 2
    assert side.read(peer, PLANS["one byte"]).result(PATIENCE).cause == "cancelled"
    eventually(lambda: peer.ask("slots_in_use").answer() == 0)


def test_runs_outside_a_cache_are_refused(new_side, peer):
    good = shuffled(4096, MIB)
    with new_side() as side:
        for bad in (good.shifted(0, CACHE - 4096), good.shifted(CACHE - 4096, 0), Plan.of([0], [0], [-4])):
            assert side.read(peer, [bad]).result(PATIENCE).cause == "bad_plan"
            assert side.holds(peer, [])
        assert side.read(peer, [good]).result(PATIENCE) is None


def test_verify_catches_bytes_that_change_on_the_way(new_side, peer):
    with new_side(verify=True) as side:
        copy = side.mover._staging.copier.copy

        def copy_and_damage(plans):
            copy(plans)
            side.buffer.tensor[12345] ^= 1

        for run_bytes in (4096, MIB):
            with patch.object(side.mover._staging.copier, "copy", copy_and_damage):
                assert side.read(peer, [shuffled(run_bytes, MIB)]).result(PATIENCE).cause == "checksum"
            assert side.read(peer, [shuffled(run_bytes, MIB)]).result(PATIENCE) is None


def test_another_transport_is_refused_by_name(setup, new_side, peer):
    other = SimpleNamespace(start=peer.start, endpoint=msgspec.structs.replace(peer.endpoint, transport="pigeon"))
    with new_side() as side:
        error = side.read(other, PLANS["one byte"]).result(PATIENCE)
    assert error.cause == "incompatible"
    assert "'pigeon'" in str(error) and repr(setup.split("/")[0]) in str(error)


def test_an_earlier_process_on_the_same_ports_is_not_read(new_side, peer):
    control = Peer(peer.endpoint.control.address, "earlier")
    earlier = SimpleNamespace(start=peer.start, endpoint=msgspec.structs.replace(peer.endpoint, control=control))
    with new_side(lease_seconds=0.3) as side:
        assert side.read(earlier, PLANS["large runs"]).result(PATIENCE).cause == "peer_silent"
        assert side.holds(peer, [])


def test_lost_repeated_and_late_messages_are_harmless(setup, new_side):
    plans = [shuffled(4096, 128 << 10, at=n * MIB, seed=n) for n in range(12)]
    with PeerProcess(setup, unreliable=True) as peer, unreliable_channels(7), new_side() as side:
        reads = [side.read(peer, [plan]) for plan in plans]
        assert [read.result(PATIENCE) for read in reads] == [None] * len(plans)
        assert side.holds(peer, plans)
        assert side.slots_in_use() == peer.ask("slots_in_use").answer() == 0


def test_workers_that_all_read_each_other_at_once_do_not_deadlock(setup, device):
    if setup.endswith("/npu"):
        pytest.skip("the peers would share one NPU")
    with (
        PeerProcess(setup, reads=True) as a,
        PeerProcess(setup, reads=True) as b,
        PeerProcess(setup, reads=True) as c,
    ):
        for reader, source in ((a, b), (b, c), (c, a)):
            reader.ask("read", source.description, [shuffled(4096, 16 * MIB).shifted(0, 16 * MIB)])
        assert [reader.answer() for reader in (a, b, c)] == ["None"] * 3
