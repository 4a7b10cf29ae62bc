"""The reading side of staging against a real server in this thread, with messages and transfers run by hand."""

import ctypes
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.memory.cutting import RunBatch
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.plan import Plan, Quantiser, Repeat
from vllm_ascend_kv.transport.base import ReadError
from vllm_ascend_kv.transport.chunks import CHUNKS_PER_PEER, StagedReads
from vllm_ascend_kv.transport.messages import Endpoint, Fetch
from vllm_ascend_kv.transport.reads import PendingRead, direct_and_staged
from vllm_ascend_kv.transport.server import StagingServer
from vllm_ascend_kv.transport.staging import RESERVED_SLOTS, SLOTS, SLOTS_PER_CHUNK, Staging

CACHE, SLOT, RUN = 4 << 20, 64 << 10, 1 << 10
CHUNK = SLOTS_PER_CHUNK * SLOT
P, D, STALLED = (Peer("127.0.0.1:1", boot) for boot in ("p", "d", "stalled"))
CHANNELS, TOKENS, TILE = 64, 16, 32
BLOCK = TOKENS * CHANNELS  # In int8.


def link(direct_bytes=1 << 40, few_runs=0):
    return SimpleNamespace(
        reads_directly=lambda plan: plan.length >= direct_bytes,
        batches=lambda plan: iter([RunBatch.of(plan[:1]), RunBatch.of(plan[1:])]),
        few_runs=few_runs,
    )


class Rig:
    """P's and D's caches and staging. D cuts chunks as on an NPU."""

    def __init__(self, direct_bytes=1 << 40, verify=False, slots_per_chunk=SLOTS_PER_CHUNK, p_slot=SLOT):
        self.theirs, self.ours = Device().allocate(CACHE), Device().allocate(CACHE)
        self.theirs.tensor.view(torch.bfloat16).normal_(generator=torch.Generator().manual_seed(0))
        self.expected = self.ours.tensor.zero_().clone()
        self.p, self.d = (
            Staging(SLOTS * slot, Device(), [cache.region], [cache.tensor], both=False)
            for cache, slot in ((self.theirs, p_slot), (self.ours, SLOT))
        )
        self.requests, self.fetches, self.transfers = deque(), [], []
        worker = SimpleNamespace(options=SimpleNamespace(verify=verify), device=SimpleNamespace(kind="npu"))
        peer = Endpoint("mooncake", P, P.address, p_slot, slots_per_chunk=slots_per_chunk)
        self.staged = StagedReads(
            peer, link(direct_bytes), worker, self.d, self.requests.append, self.fail, lambda _: None
        )
        self.server = StagingServer(self.p, 10, lambda _, answer: self.staged.receive(answer))

    def fail(self, read, error):
        if read.error is None:
            read.error = error
            self.staged.drop(read)

    def read(self, *plans):
        read = PendingRead([], lambda _: None)
        self.staged.add(read, [plan.shifted(self.theirs.region.start, self.ours.region.start) for plan in plans], False)
        return read

    def scattered(self, at, nbytes, arrives=True):
        """A read that reverses the order of the runs there."""
        source = at + np.arange(0, nbytes, RUN)
        if arrives:
            self.expected[at : at + nbytes] = self.theirs.tensor[at : at + nbytes].view(-1, RUN).flip(0).flatten()
        return self.read(Plan(source, source[::-1], np.full(len(source), RUN)))

    def tensor(self, number, blocks, factor, offset):
        """The plan that quantises one tensor's blocks into NZ, in reverse order."""
        at, places = number * CHUNK, np.arange(blocks) * BLOCK
        rows = self.theirs.tensor[at : at + 2 * blocks * BLOCK].view(torch.bfloat16).view(-1, CHANNELS)
        values = torch.clamp(torch.round(rows * factor + offset), -128, 127).to(torch.int8).view(torch.uint8)
        self.expected[at : at + blocks * BLOCK] = values.view(blocks, TOKENS, -1, TILE).transpose(1, 2).flip(0).ravel()
        repeats = Repeat(TOKENS, 2 * CHANNELS, TILE), Repeat(CHANNELS // TILE, 2 * TILE, TOKENS * TILE)
        quantiser = Quantiser(lambda: (factor, offset), torch.bfloat16, range(CHANNELS))
        return Plan(at + 2 * places, at + places[::-1], np.full(blocks, 2 * TILE), repeats, quantiser)

    def start(self):
        """Go as far as is possible without a transfer ending."""
        self.staged.start_chunks()
        while self.requests:
            if isinstance(request := self.requests.popleft(), Fetch):
                self.fetches.append(request)
                self.server.fetch(D, request)
            else:
                self.server.free(D, request)
        self.staged.start_chunks()
        if self.requests:
            return self.start()
        self.transfers += iter(self.staged.next_transfer, None)

    def land(self):
        transfer = self.transfers.pop(0)
        for source, target, length in zip(*transfer.batch, strict=True):
            ctypes.memmove(target, source, length)
        transfer.ended()
        return sum(transfer.batch.lengths)

    def run(self, *reads):
        """Returns the bytes of each transfer."""
        sizes = []
        self.start()
        while self.transfers:
            sizes.append(self.land())
            self.start()
        assert [(read.has_ended, read.error) for read in reads] == [(True, None)] * len(reads)
        assert self.ours.tensor.equal(self.expected)
        return sizes

    def is_idle(self):
        return self.p.outgoing.in_use == self.d.incoming.in_use == 0


def stall(slots):
    """Another peer takes all that it may."""
    return list(iter(lambda: slots.take(STALLED, 1), None))


@pytest.mark.parametrize(
    ("settings", "chunk"),
    [({}, CHUNK), ({"slots_per_chunk": 1}, SLOT), ({"p_slot": SLOT // 2}, CHUNK // 2), ({"p_slot": 2 * SLOT}, CHUNK)],
    ids=["equal", "an earlier release", "smaller slots", "larger slots"],
)
def test_chunks_are_as_large_as_both_sides_allow(settings, chunk):
    rig = Rig(**settings)
    assert rig.run(rig.scattered(0, 4 * CHUNK)) == [chunk] * (4 * CHUNK // chunk)
    assert rig.is_idle()


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("side", ["p", "d"])
def test_beside_a_stalled_peer_chunks_shrink_to_one_slot(side, verify):
    rig = Rig(verify=verify)
    slots = rig.p.outgoing if side == "p" else rig.d.incoming
    held = stall(slots)
    assert len(held) == SLOTS - RESERVED_SLOTS
    reads = [rig.scattered(0, CHUNK + SLOT), *(rig.scattered((2 + n) * CHUNK, SLOT // 2) for n in range(6))]
    sizes = rig.run(*reads)
    assert max(sizes) == SLOT and sum(sizes) == CHUNK + 4 * SLOT
    for each in held:
        slots.give_back(STALLED, each)
    assert rig.run(rig.scattered(8 * CHUNK, CHUNK)) == ([SLOT] * SLOTS_PER_CHUNK if verify else [CHUNK])
    assert rig.is_idle()


def test_a_reader_that_is_short_of_slots_stops_asking_for_more_than_it_can_take():
    rig = Rig()
    stall(rig.d.incoming)
    rig.run(rig.scattered(0, 12 * CHUNK))
    sizes = [fetch.plan(CHUNK).nbytes for fetch in rig.fetches]
    assert sizes == [CHUNK] * CHUNKS_PER_PEER + [SLOT] * (12 * SLOTS_PER_CHUNK - CHUNKS_PER_PEER)


def test_a_chunk_from_the_peers_cache_shrinks_too():
    rig, scales = Rig(direct_bytes=1), torch.tensor([[30.0], [1.0]], dtype=torch.bfloat16)
    stall(rig.d.incoming)
    read = rig.read(*(rig.tensor(number, SLOT // BLOCK // 4, *scales) for number in range(7)))
    assert sum(rig.run(read)) == 7 * SLOT // 2
    assert not rig.fetches


def test_a_peer_that_does_not_answer_holds_none_of_our_slots():
    rig = Rig()
    rig.scattered(0, 8 * CHUNK)
    rig.staged.start_chunks()
    assert len(rig.requests) == CHUNKS_PER_PEER and rig.d.incoming.in_use == 0


def test_a_reader_without_any_slot_knows_that_only_others_can_help():
    rig = Rig()
    held = stall(rig.d.incoming) + [rig.d.incoming.take(peer, 1) for peer in range(RESERVED_SLOTS)]
    read = rig.scattered(0, SLOT)
    rig.start()
    assert rig.staged.waits_for_others and not rig.transfers
    rig.d.incoming.give_back(STALLED, held[0])
    rig.run(read)
    assert not rig.staged.waits_for_others


def test_waiting_reads_share_a_chunk():
    rig = Rig()
    assert rig.run(*(rig.scattered(n * SLOT, 8 * RUN) for n in range(20))) == [20 * 8 * RUN]


@pytest.mark.parametrize("verify", [False, True])
def test_a_read_that_fails_leaves_nothing_in_the_cache_and_spares_the_others_of_its_chunk(verify):
    rig = Rig(verify=verify)
    first, failed, last = (rig.scattered(n * SLOT, 8 * RUN, arrives=n != 1) for n in range(3))
    rig.start()
    rig.fail(failed, ReadError("cancelled"))
    assert failed.has_ended
    assert rig.run(first, last) == [3 * 8 * RUN]
    assert rig.is_idle()


@pytest.mark.parametrize("one_is_cancelled", [False, True])
def test_damage_fails_every_read_of_the_chunk(one_is_cancelled):
    rig = Rig(verify=True)
    reads = [rig.scattered(n * SLOT, 8 * RUN) for n in range(3)]
    rig.start()
    if one_is_cancelled:
        rig.fail(reads.pop(), ReadError("cancelled"))
    rig.p.buffer.tensor[5] ^= 1
    rig.land()
    rig.start()
    assert {read.error.cause for read in reads} == {"checksum"}
    assert rig.is_idle()


@pytest.mark.parametrize("direct_bytes", [1, 1 << 40], ids=["from the cache", "packed"])
def test_an_abandoned_chunk_keeps_its_slots_until_its_transfers_have_ended(direct_bytes):
    rig = Rig(direct_bytes)
    blocks = np.arange(4) * 2 * SLOT
    read = rig.read(Plan(blocks, blocks, np.full(4, RUN), (Repeat(SLOT // RUN, RUN, 2 * RUN),)))
    rig.start()
    assert bool(rig.fetches) == (direct_bytes > 1)
    rig.fail(read, ReadError("cancelled"))
    while rig.transfers:
        assert rig.d.incoming.in_use == SLOTS_PER_CHUNK
        rig.land()
    rig.run()
    assert rig.is_idle()


def test_a_partly_packed_chunk_is_abandoned_if_only_its_other_part_is_wanted():
    rig = Rig()
    stall(rig.p.outgoing)
    failed, other = rig.scattered(0, SLOT, arrives=False), rig.scattered(SLOT, SLOT)
    rig.staged.start_chunks()
    rig.fail(failed, ReadError("cancelled"))
    rig.start()
    assert rig.run(other) == [SLOT]


@pytest.mark.parametrize("settings", [{"direct_bytes": 1}, {}, {"verify": True}], ids=str)
def test_tensors_of_one_chunk_keep_their_own_scales(settings):
    rig, generator = Rig(**settings), torch.Generator().manual_seed(1)

    def scales(count, dtype=torch.bfloat16):
        return [(size * torch.randn(count, generator=generator)).to(dtype) for size in (60, 5)]

    kinds = [(3, CHANNELS), (3, CHANNELS), (2, CHANNELS), (3, CHANNELS), (3, 1), (3, 1), (3, 1, torch.float32)]
    plans = [rig.tensor(number, blocks, *scales(*kind)) for number, (blocks, *kind) in enumerate(kinds)]
    reads = rig.read(*plans[:5]), rig.read(*plans[5:])
    assert sum(rig.run(*reads)) == sum(plan.nbytes for plan in plans)
    assert len(rig.fetches) == ("direct_bytes" not in settings)


def test_equally_long_tensors_share_their_launches(monkeypatch):
    rig, scales = Rig(direct_bytes=1), torch.tensor([[30.0], [1.0]], dtype=torch.bfloat16)
    read = rig.read(*(rig.tensor(number, 2 + number % 2, *scales) for number in range(12)))
    roundings, round_ = [], torch.Tensor.round_
    monkeypatch.setattr(torch.Tensor, "round_", lambda values: roundings.append(len(values)) or round_(values))
    rig.run(read)
    assert roundings == [6, 6]


def test_a_failed_read_is_not_quantised_into_the_cache():
    rig, scales = Rig(direct_bytes=1), torch.tensor([[30.0], [1.0]], dtype=torch.bfloat16)
    reads = [rig.read(rig.tensor(number, 2, *scales)) for number in range(3)]
    rig.start()
    rig.fail(reads.pop(1), ReadError("cancelled"))
    rig.expected[CHUNK : 2 * CHUNK] = 0
    rig.run(*reads)


@pytest.mark.parametrize(("few_runs", "is_direct"), [(6, True), (5, False)])
def test_a_few_strided_runs_are_read_directly(few_runs, is_direct):
    plan = Plan(np.array([0, 1000]), np.array([500, 0]), np.array([8, 8]), (Repeat(3, 8, 16),))
    direct, staged = direct_and_staged([plan], link(1, few_runs))
    runs = RunBatch([0, 8, 16, 1000, 1008, 1016], [500, 516, 532, 0, 16, 32], [8] * 6)
    assert (list(map(RunBatch.of, direct)), len(staged)) == (([runs], 0) if is_direct else ([], 1))
