"""Every transport against peers that are really frozen, killed and restarted."""

import threading
import time

import pytest

from tests.support.store.old_mooncake import not_on_old_mooncake
from tests.support.transport.movers import CACHE, PATIENCE, SETUPS, PeerProcess, Side, device_for, eventually, shuffled
from vllm_ascend_kv.transport.staging import RESERVED_SLOTS, SLOTS

MIB = 1 << 20
HALF = CACHE // 2
PROBE = [shuffled(4096, MIB, at=HALF), shuffled(MIB, 4 * MIB, at=HALF + 4 * MIB)]

SLOW = ("mooncake/stand-in", "hccl/stand-in")  # `make test` has these transports on the CPU.

pytestmark = pytest.mark.parametrize(
    "setup", [pytest.param(*s.values, marks=[*s.marks, pytest.mark.full]) if s.values[0] in SLOW else s for s in SETUPS]
)


@pytest.fixture
def side(setup):
    with device_for(setup, short_timeouts=True) as device, Side(setup, device, lease_seconds=3) as side:
        yield side


def start_long_reads(side, peer):
    """Direct and staged ones, into the first half of the cache. Returns once bytes flow."""
    reads = [side.read(peer, [shuffled(size, HALF)] * 500) for size in (2 * MIB, 32 << 10, 2 * MIB, 32 << 10)]
    eventually(lambda: side.bytes()[:HALF:4096].any())
    return reads


@not_on_old_mooncake("has no deadline over TCP, so a read from a frozen peer ends only when that thaws or dies")
def test_a_frozen_peer_holds_up_nobody_and_writes_nothing_late(setup, side):
    with PeerProcess(setup, short_timeouts=True) as peer, PeerProcess(setup) as healthy:
        reads = start_long_reads(side, peer)
        peer.freeze()
        assert side.read(healthy, PROBE).result(PATIENCE) is None
        assert side.slots_in_use() <= SLOTS - RESERVED_SLOTS

        assert {read.result(PATIENCE).cause for read in reads} <= {"transport", "peer_silent"}
        side.buffer.tensor[:HALF] = 0
        peer.thaw()
        # Two tries, since a transport may still be cooling down. A success shows that the late bytes have passed.
        assert any(side.read(peer, PROBE).result(PATIENCE) is None for _ in range(2))
        assert side.holds(peer, PROBE)
        eventually(lambda: side.slots_in_use() == peer.ask("slots_in_use").answer() == 0)


def test_a_peer_frozen_at_first_contact_holds_up_nobody(setup, side):
    with PeerProcess(setup) as peer, PeerProcess(setup) as healthy:
        peer.freeze()
        stuck = side.read(peer, [shuffled(MIB, HALF)])
        assert side.read(healthy, PROBE).result(PATIENCE) is None
        stuck.read.cancel()
        assert stuck.result(PATIENCE).cause in ("cancelled", "peer_silent")
        assert side.slots_in_use() == 0
        peer.thaw()
        assert side.read(peer, PROBE).result(PATIENCE) is None
        assert side.holds(peer, PROBE)


def test_a_killed_peer_fails_its_reads_and_its_successor_works(setup, side):
    with PeerProcess(setup) as peer:
        threads = set(threading.enumerate())
        reads = start_long_reads(side, peer)
        peer.kill()
        assert {read.result(PATIENCE).cause for read in reads} <= {"transport", "peer_silent"}
    side.buffer.tensor.zero_()
    eventually(lambda: not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("kv-")])
    port = int(peer.endpoint.control.address.rpartition(":")[2])
    with PeerProcess(setup, seed=2, ports=f"{port}-{min(port + 50, 65535)}") as successor:
        assert side.read(successor, PROBE).result(PATIENCE) is None
        assert side.holds(successor, PROBE)
        assert side.slots_in_use() == 0


def test_a_frozen_reader_loses_its_slots_and_holds_up_nobody(setup):
    with (
        device_for(setup, short_timeouts=True) as device,
        Side(setup, device, seed=1, serves=True, reads=False, lease_seconds=1) as server,
        PeerProcess(setup, reads=True) as frozen,
        PeerProcess(setup, reads=True) as healthy,
    ):
        frozen.ask("read", server.description, [shuffled(32 << 10, HALF)] * 2000)
        while True:
            eventually(server.slots_in_use)
            frozen.freeze()
            time.sleep(0.1)
            if server.slots_in_use():
                break
            frozen.thaw()
        assert healthy.ask("read", server.description, PROBE[:1]).answer() == "None"
        eventually(lambda: server.slots_in_use() == 0)
        frozen.thaw()
        assert "ReadError" in frozen.answer()


def test_either_side_can_close_its_mover_and_open_another(setup, side):
    plans = [shuffled(4096, MIB, at=turn * MIB) for turn in range(3)]
    with PeerProcess(setup) as peer:
        assert side.read(peer, plans[:1]).result(PATIENCE) is None
        peer.endpoint = peer.ask("reopen").answer()
        assert side.read(peer, plans[1:2]).result(PATIENCE) is None
        side.reopen()
        assert side.read(peer, plans[2:]).result(PATIENCE) is None
        assert side.holds(peer, plans)
