"""The serving side's leases, limits and bounds checks, with a clock of our own."""

import random
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import xxhash

from vllm_ascend_kv.control.channel import Codec, Peer
from vllm_ascend_kv.control.messages import Message
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.plan import Plan, Repeat
from vllm_ascend_kv.transport import server
from vllm_ascend_kv.transport.backends import hccl
from vllm_ascend_kv.transport.messages import (
    Endpoint,
    Fetch,
    Free,
    Freed,
    Packed,
    Queued,
    ReaderMessage,
    Refused,
    ServerMessage,
)
from vllm_ascend_kv.transport.staging import RESERVED_SLOTS, SLOTS, SLOTS_PER_CHUNK, Staging

CACHE, LEASE = 1 << 20, 10
SLOT, SHARE = (1 << 20) // SLOTS, SLOTS - RESERVED_SLOTS
PEERS = [Peer("127.0.0.1:1", str(boot)) for boot in range(100)]


class Rig:
    """A staging server over a small cache, with a clock that the test sets and a record of its answers."""

    def __init__(self):
        self.cache = Device().allocate(CACHE)
        self.cache.tensor.random_(1, 256)
        self.start, self.now, self.sent = self.cache.region.start, 0.0, []
        self.staging = Staging(1 << 20, Device(), [self.cache.region], [self.cache.tensor], both=False)
        self.server = server.StagingServer(
            self.staging, LEASE, lambda _, answer: self.sent.append(answer), lambda: self.now
        )

    def tell(self, message, peer=PEERS[0]):
        self.sent.clear()
        (self.server.fetch if isinstance(message, Fetch) else self.server.free)(peer, message)
        return list(self.sent)

    def fetch(self, chunk, peer=PEERS[0]):
        return self.tell(Fetch.of(chunk, Plan.of([self.start + chunk], [0], [100]), False), peer)

    def fetch_slots(self, chunk, slots, first_entries=1, peer=PEERS[0]):
        """An entry for each slot, from the cache's end backwards."""
        source = self.start + CACHE - SLOT * np.arange(1, slots + 1)
        return self.tell(Fetch.of(chunk, Plan(source, source, np.full(slots, SLOT)), True, first_entries), peer)

    def holds(self, packed, slots):
        at = packed.address - self.staging.buffer.region.start
        expected = self.cache.tensor.view(-1, SLOT).flip(0)[:slots].flatten()
        has_checksum = packed.checksum == xxhash.xxh3_64_intdigest(expected.numpy())
        return has_checksum and self.staging.buffer.tensor[at : at + slots * SLOT].equal(expected)

    def wait(self, seconds):
        self.now += seconds
        self.server.expire()


@pytest.fixture
def rig():
    return Rig()


def test_a_slot_is_confirmed_however_often_and_late_messages_come(rig):
    (packed,) = rig.fetch(7)
    at = packed.address - rig.staging.buffer.region.start
    assert rig.staging.buffer.tensor[at : at + 100].equal(rig.cache.tensor[7:107])
    assert rig.fetch(7) == [packed]
    confirmed = [Freed(7, packed.lease)]
    assert rig.tell(Free(7, packed.lease)) == rig.tell(Free(7, packed.lease)) == rig.fetch(7) == confirmed
    assert rig.staging.outgoing.in_use == 0


def test_a_reclaimed_slot_is_never_confirmed(rig):
    (packed,) = rig.fetch(1)
    rig.wait(LEASE + 1)
    (next_use,) = rig.fetch(2, PEERS[1])
    assert next_use.address == packed.address
    assert rig.fetch(1) == rig.tell(Free(1, packed.lease)) == [Freed(1, 0)]


def test_a_forgotten_chunk_that_is_packed_again_has_another_lease(rig, monkeypatch):
    monkeypatch.setattr(server, "MAX_REMEMBERED_CHUNKS", 1)
    (packed,) = rig.fetch(1)
    rig.wait(LEASE + 1)
    rig.tell(Free(2, 0))
    rig.fetch(1)
    (freed,) = rig.tell(Free(1, packed.lease))
    assert freed.lease != packed.lease


def test_repeating_a_fetch_renews_the_lease(rig):
    (packed,) = rig.fetch(1)
    for _ in range(5):
        rig.wait(LEASE - 1)
        rig.fetch(1)
    assert rig.tell(Free(1, packed.lease)) == [Freed(1, packed.lease)]


def test_a_fetch_that_its_cancellation_overtook_takes_no_slot(rig):
    rig.tell(Free(1, 0))
    assert rig.fetch(1) == [Freed(1, 0)]
    assert rig.staging.outgoing.in_use == 0


def test_a_chunk_beyond_the_peers_share_waits_its_turn(rig):
    (first,), *_ = (rig.fetch(chunk) for chunk in range(SHARE + 1))
    assert rig.fetch(SHARE) == [Queued(SHARE)]
    _, packed = rig.tell(Free(0, first.lease))
    assert isinstance(packed, Packed) and packed.chunk == SHARE


def test_a_chunk_takes_several_slots_or_else_one_for_its_first_entries(rig):
    answers = [rig.fetch_slots(0, SLOTS_PER_CHUNK, peer=peer)[0] for peer in PEERS[:3]]
    assert [packed.is_partial for packed in answers] == [False, False, True]
    assert all(map(rig.holds, answers, (SLOTS_PER_CHUNK, SLOTS_PER_CHUNK, 1)))
    assert rig.staging.outgoing.in_use == SHARE + 1
    rig.tell(Free(0, answers[0].lease))
    assert rig.fetch_slots(0, SLOTS_PER_CHUNK, peer=PEERS[2]) == answers[2:]
    rig.wait(LEASE + 1)
    assert rig.staging.outgoing.in_use == 0


def test_a_reader_that_holds_slots_waits_for_a_whole_chunk_and_is_served_in_order(rig):
    (small,), _ = rig.fetch(0), rig.fetch_slots(1, SLOTS_PER_CHUNK)
    assert rig.fetch_slots(2, SLOTS_PER_CHUNK) + rig.fetch(3) == [Queued(2), Queued(3)]
    _, packed = rig.tell(Free(0, small.lease))
    assert (packed.chunk, packed.is_partial) == (2, False)


@pytest.mark.parametrize(("slots", "first_entries"), [(SLOTS_PER_CHUNK + 1, 1), (3, 2), (2, 0), (2, 1 << 62)])
def test_a_chunk_that_could_wait_for_ever_is_refused(rig, slots, first_entries):
    (answer,) = rig.fetch_slots(0, slots, first_entries)
    assert isinstance(answer, Refused)


def test_messages_keep_their_meaning_for_a_release_whose_chunks_are_one_slot(rig):
    class OldFetch(Message, frozen=True, tag="Fetch"):
        chunk: int
        sources: bytes
        lengths: bytes
        repeats: tuple
        verify: bool

    class OldPacked(Message, frozen=True, tag="Packed"):
        chunk: int
        lease: int
        address: int
        checksum: int | None

    def received_as(kind, message):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)

    old_fetch = received_as(OldFetch, Fetch.of(1, Plan.of([rig.start + CACHE - SLOT], [0], [SLOT]), True, 1))
    (packed,) = rig.tell(received_as(Fetch, old_fetch))
    assert rig.holds(packed, 1)
    assert received_as(Packed, received_as(OldPacked, packed)) == packed
    old_endpoint = {"transport": "mooncake", "control": PEERS[0], "address": "127.0.0.1:2", "slot_bytes": SLOT}
    assert received_as(Endpoint, old_endpoint).slots_per_chunk == 1


def test_a_whole_instance_of_stalled_readers_leaves_room_for_another(rig):
    for peer in PEERS[:8]:
        for chunk in range(50):
            rig.fetch_slots(chunk, SLOTS_PER_CHUNK, peer=peer)
    assert isinstance(rig.fetch(0, PEERS[-1])[0], Packed)
    assert len(rig.server._waiting) == 8 * server.MAX_WAITING_CHUNKS_PER_PEER
    rig.wait(LEASE + 1)
    assert rig.staging.outgoing.in_use == len(rig.server._waiting) == 0


@pytest.mark.parametrize(
    ("sources", "lengths", "repeats"),
    [
        ([-1], [8], ()),
        ([CACHE - 7], [8], ()),
        ([0], [0], ()),
        ([0, 0], [-8, 16], ()),
        ([0, 0], [8], ()),
        ([], [], ()),
        ([0], [CACHE // SLOTS + 1], ()),
        ([0] * 4, [1 << 62] * 4, ()),
        ([0], [8], (Repeat(2, CACHE, 0),)),
        ([0], [8], (Repeat(2, -1, 0),)),
        ([0], [1], (Repeat(1 << 30, 0, 0),) * 4),
        ([0, 0], [8, 16], (Repeat(2, 8, 0),)),
    ],
)
def test_runs_outside_the_cache_or_beyond_a_slot_are_refused(rig, sources, lengths, repeats):
    source = rig.start + np.array(sources, np.int64)
    (answer,) = rig.tell(Fetch.of(0, Plan(source, source, np.array(lengths, np.int64), repeats), True))
    assert isinstance(answer, Refused)
    assert rig.staging.outgoing.in_use == 0


def test_other_peers_slots_cannot_be_fetched(rig):
    (packed,) = rig.fetch(0, PEERS[1])
    (answer,) = rig.tell(Fetch.of(0, Plan.of([packed.address], [0], [8]), False))
    assert isinstance(answer, Refused)


def mutations(frames, count):
    rng = random.Random(0)
    for _ in range(count):
        frame = bytearray(rng.choice(frames))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(frame))
            frame[at : at + rng.choice((1, 1, 1, 0, 2))] = rng.randbytes(rng.choice((1, 1, 1, 0)))
        yield bytes(frame)


def decoded(message_type, messages):
    codec = Codec(message_type, PEERS[0], Trust(None))
    for frame in mutations([codec.encode(PEERS[0], message) for message in messages], 10_000):
        try:
            yield codec.decode(frame)[:2]
        except ValueError:
            continue


def test_damaged_requests_break_nothing(rig):
    source = rig.start + np.arange(3) * 4096
    plans = [Plan(source, source, np.full(3, 64), repeats) for repeats in ((), (Repeat(4, 128, 0), Repeat(2, 64, 0)))]
    messages = [Fetch.of(1 << 40, plan, True) for plan in plans] + [Free(1, 1), Packed(1, 1, 1, 1), Refused(1, "no")]
    answers = set()
    for peer, message in decoded(ReaderMessage | ServerMessage, messages):
        if isinstance(message, Fetch | Free):
            answers.update(map(type, rig.tell(message, peer)))
            rig.wait(LEASE + 1)
            rig.server._ended.clear()
    assert answers == {Packed, Refused, Freed}
    assert rig.staging.outgoing.in_use == 0


def test_damaged_pulls_stay_within_staging(rig):
    region = rig.staging.buffer.region
    transport, refused = SimpleNamespace(worker=SimpleNamespace(staging=rig.staging.buffer)), 0
    for _, pull in decoded(hccl.GroupMessage, [hccl.Pull("a", 0, region.start, 70_000), hccl.Join("a", {"0": b"key"})]):
        if isinstance(pull, hccl.Pull):
            try:
                tensor = hccl._HcclTransport.staged(transport, pull.address, pull.length)
            except ValueError:
                refused += 1
            else:
                assert (tensor.data_ptr(), len(tensor)) == (pull.address, pull.length)
    assert refused


@pytest.mark.parametrize("field", [{"address": "example.org:1"}, {"slot_bytes": 0}, {"details": bytes(1 << 17)}])
def test_an_endpoints_fields_are_bounded(field):
    fields = {"transport": "mooncake", "control": PEERS[0], "address": "127.0.0.1:2", "slot_bytes": 1 << 20}
    msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=Endpoint)
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode(fields | field), type=Endpoint)
