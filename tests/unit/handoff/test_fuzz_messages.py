"""Nothing from a peer or a client raises in a state machine, sticks in one, or writes outside a load's blocks."""

import contextlib
import random

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.simulation.bench import (
    FINGERPRINT,
    KEY,
    LAYOUT,
    ORDER,
    TIMING,
    D,
    LoaderBench,
    P,
    Wire,
    description_of,
    peer,
)
from tests.support.simulation.memory import NUM_BLOCKS, Shape, layouts_of
from vllm_ascend_kv.control.channel import Codec, OtherVersion
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.handoff import messages as m
from vllm_ascend_kv.handoff.announcer import Announcer, PrefillChunk
from vllm_ascend_kv.handoff.claims import ClaimBook, ClaimStage
from vllm_ascend_kv.handoff.offers import OfferBook
from vllm_ascend_kv.memory.layout import Axis, CacheGroup, Layer, Layout, TensorView
from vllm_ascend_kv.rendezvous.params import TransferParamsParser
from vllm_ascend_kv.rendezvous.tickets import Invitation, Ticket, decode_params, prefill_params

quick = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
# Hypothesis takes a millisecond an example, so where breadth matters an example seeds many plain mutations.
generators = st.integers(0, 1 << 32).map(random.Random)

LATE = 3 * TIMING.patience
NUMBERS = (0, 1, 2, 3, 4, 7, 8, 16, NUM_BLOCKS, 1 << 30)
ODD_VALUES = (None, True, -1, 1 << 63, 1.5, "", "x" * 5000, "127.0.0.1:9", "http://[", "\0", [], [[]], {}, {"": {}})
READY = m.Ready("offer", 0, [7, 7], m.BlockTable(7, [[1, 2]]))
SAMPLES = [
    m.Hello(KEY),
    m.Claim(KEY, "claim", "offer"),
    m.Offer("claim", m.OfferState.PROMISED, "offer", 1, FINGERPRINT),
    m.Describe(),
    description_of(LAYOUT),
    m.Watch("offer"),
    READY,
    m.Check(KEY, "claim", "offer", 0),
    m.Confirm("claim", 0),
    m.Release(KEY, "claim"),
    m.Status("name", [m.PeerStatus("decode", D.address, 1.0)], []),
]
# One head in two tiles, as with `enable_kv_nz`.
TILED_VIEW = TensorView(0, "float16", 16, 4, Axis(4, 2), Axis(), Axis(2, 8), 2)
TILED = Layout(NUM_BLOCKS, (CacheGroup(4),), (Layer("layer.0", 0, 0, 1, (TILED_VIEW,)),))

numbers = st.sampled_from(NUMBERS)
attempts = st.sampled_from((0, 0, 1, 1 << 30))
keys = st.sampled_from((KEY, KEY, m.OfferKey(KEY.transfer, "another")))
claims = st.sampled_from(("claim", "claim", KEY.transfer, "another"))
offer_ids = st.sampled_from(("offer", "offer", "offer", "another"))
senders = st.sampled_from((P, P, peer(0)))
fingerprints = st.sampled_from((FINGERPRINT, FINGERPRINT, {}))
offers = st.builds(m.Offer, claims, st.sampled_from(m.OfferState), offer_ids | st.just(""), attempts, fingerprints)
tables = st.builds(m.BlockTable, numbers, st.lists(st.lists(numbers, max_size=3), max_size=2))
readies = st.builds(m.Ready, offer_ids, attempts, st.lists(numbers, min_size=1, max_size=3), st.none() | tables)


def mutated(value, generator, replacements):
    """A copy of plain data with one part, at any depth, replaced or removed."""
    if not isinstance(value, dict | list | tuple) or not value or generator.random() < 0.05:
        return generator.choice(replacements)
    copy = dict(value) if isinstance(value, dict) else list(value)
    part = generator.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if generator.random() < 0.05:
        del copy[part]
    else:
        copy[part] = mutated(copy[part], generator, replacements)
    return copy


def renumbered(value, generator, chance):
    """A copy of plain data in which some numbers and flags differ."""
    if isinstance(value, dict):
        return {name: renumbered(part, generator, chance) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [renumbered(part, generator, chance) for part in value]
    if isinstance(value, str) or generator.random() > chance:
        return value
    return (
        not value
        if isinstance(value, bool)
        else generator.choice((*NUMBERS, *[2 * (value or 0), (value or 0) // 2] * 9))
    )


def require_sendable(wire):
    for message in wire.take():
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=m.HandoffMessage) == message


def require_within_targets(bench, layout):
    views = [view for layer in layout.layers for view in layer.views]
    starts = [
        (view.address + block * view.block_stride, view.block_stride) for view in views for block in ORDER.targets
    ]
    allowed = {start + i for start, size in starts for i in range(size)}
    for plan in (plan for read in bench.reads for plan in read.plans):
        extent = sum((repeat.count - 1) * repeat.target_stride for repeat in plan.repeats)
        assert plan.length.min() > 0
        assert {*plan.target.tolist(), *(plan.target + plan.length + extent - 1).tolist()} <= allowed


@quick
@given(generators, st.binary(max_size=40))
def test_a_damaged_frame_raises_only_value_error_and_never_passes_the_secret(generator, noise):
    for trust in (Trust(None), Trust("secret")):
        sender, receiver = Codec(m.HandoffMessage, P, trust), Codec(m.HandoffMessage, D, trust)
        for message in SAMPLES:
            frame = sender.encode(D, message)
            assert receiver.decode(frame) == (P, message, False)
            at = generator.randrange(len(frame))
            flipped = frame[:at] + bytes([frame[at] ^ generator.randrange(1, 256)]) + frame[at + 1 :]
            for damaged in (noise, frame[:at], flipped, frame[:at] + noise + b"\x91" * 5000):
                with pytest.raises(ValueError) if trust.enabled else contextlib.suppress(ValueError):
                    receiver.decode(damaged)


@quick
@given(generators)
def test_a_message_of_the_wrong_shape_raises_only_value_error(generator):
    sender, receiver = Codec(m.HandoffMessage, P, Trust(None)), Codec(m.HandoffMessage, D, Trust(None))
    for message in SAMPLES * 3:
        plain = mutated(msgspec.to_builtins(message, builtin_types=[bytes]), generator, ODD_VALUES + NUMBERS)
        try:
            decoded = receiver.decode(sender.encode(D, plain))[1]
        except ValueError:
            continue
        assert isinstance(decoded, m.HandoffMessage)


@quick
@given(generators)
def test_any_parameters_raise_only_value_error_and_never_forge_a_signature(generator):
    secret = Trust("secret")
    ticket, invitation = Ticket("t", "d", P.address, P.boot).signed(secret), Invitation("t", "http://p/").signed(secret)
    child = {"ticket": msgspec.to_builtins(ticket)}
    valid = [
        prefill_params(invitation),
        decode_params(invitation),
        {"do_remote_prefill": True, **child, "metaserver": "http://p/", "prefill_failed": "why"},
        {"do_remote_decode": True, "batch_kv_transfer_params": {"a": child, "b": child}},
    ]
    for raw in valid * 5:
        raw = mutated(raw, generator, (*ODD_VALUES, "\ud800", "http://p/\ud800", 1 << 200))
        for trust in (Trust(None), secret):
            try:
                parsed = TransferParamsParser(trust, ("http://p/",)).read(raw)
            except ValueError:
                continue
            if parsed:
                msgspec.msgpack.encode(
                    (parsed.invitation and parsed.invitation.transfer, [t.transfer for t in parsed.tickets])
                )
                assert not trust.enabled or {parsed.invitation, *parsed.tickets} <= {None, invitation, ticket}


@quick
@given(generators)
def test_any_layouts_are_refused_or_read_into_the_loads_own_blocks(generator):
    ours = generator.choice((TILED, LAYOUT, layouts_of(Shape(tp=2))[0], layouts_of(Shape(tp=2, head_major=True))[1]))
    honest = [TILED] if ours is TILED else layouts_of(Shape(generator.choice((1, 2, 4)), 1, generator.choice((2, 4))))
    for _ in range(25):
        try:
            plain = renumbered(msgspec.to_builtins(honest), generator, generator.choice((0.2, 0.4)) / len(honest) / 3)
            layouts = msgspec.convert(plain, list[Layout])
        except msgspec.ValidationError:
            continue
        require_safe_load(ours, layouts)


def require_safe_load(ours, layouts):
    bench = LoaderBench(ours)
    bench.loader.start(ORDER, 0)
    bench.loader.receive(P, description_of(*layouts), 0)
    for rank, layout in enumerate(layouts):
        ready = m.Ready("offer", 0, [7] * len(layout.layers), m.BlockTable(7, [[1] * 7]))
        bench.loader.receive(peer(rank), ready, 0)
    require_within_targets(bench, ours)
    bench.finish_reads()
    bench.loader.tick(LATE)
    (outcome,) = bench.outcomes
    return outcome


def test_narrower_tiles_are_refused():
    view = msgspec.structs.replace(TILED_VIEW, rows=Axis(4, 1), tiles=Axis(4, 4), width=1)
    theirs = Layout(NUM_BLOCKS, (CacheGroup(4),), (Layer("layer.0", 0, 0, 1, (view,)),))
    assert require_safe_load(TILED, [theirs]) == "incompatible"


def test_ranks_that_disagree_about_sharding_are_refused():
    def rank(shard, shards):
        view = TensorView(0, "float16", 32, 4, Axis(4, 8), Axis(8 // shards, 1), Axis(), 1)
        return Layout(NUM_BLOCKS, (CacheGroup(4),), (Layer("layer.0", 0, shard, shards, (view,)),))

    view = TensorView(0, "float16", 4, 4, Axis(4, 1), Axis(), Axis(), 1)
    ours = Layout(NUM_BLOCKS, (CacheGroup(4),), (Layer("layer.0", 0, 1, 8, (view,)),))
    assert require_safe_load(ours, [rank(0, 8), rank(1, 2)]) == "incompatible"


@quick
@given(
    st.lists(st.tuples(senders, offers | readies | st.just(READY) | st.builds(m.Confirm, claims, attempts) | st.none()))
)
def test_any_messages_end_a_load_once(events):
    bench = LoaderBench()
    bench.loader.start(ORDER, 0)
    bench.loader.receive(P, description_of(LAYOUT), 0)
    for sender, message in events:
        if message is None:
            bench.finish_reads()
        else:
            bench.loader.receive(peer(0) if isinstance(message, m.Ready) else sender, message, 0)
        require_within_targets(bench, LAYOUT)
    bench.loader.tick(LATE)
    bench.finish_reads()
    assert len(bench.ended) == 1
    require_sendable(bench)


@quick
@given(st.lists(st.tuples(senders, offers | st.builds(m.Hello, keys) | st.just(OtherVersion(2, 1)))))
def test_any_messages_end_a_claim(events):
    wire = Wire()
    book = ClaimBook(wire.context, FINGERPRINT)
    claim = book.add("request", KEY, 0, TIMING.offer, expects_hello=True)
    for now, (sender, message) in enumerate(events):
        book.receive(sender, message, now)
        book.tick(now)
    book.tick(LATE)
    assert claim.stage in (ClaimStage.MISSED, ClaimStage.FAILED)
    book.release("request")
    assert book.status(LATE) == []
    require_sendable(wire)


@quick
@given(
    st.lists(
        st.tuples(senders, st.sampled_from((m.Claim, m.Check, m.Release)), keys, claims, st.integers(0, 2), attempts)
    )
)
def test_any_messages_close_each_offer_once(events):
    wire = Wire()
    book = OfferBook(wire.context, FINGERPRINT)
    ids = [book.add(name, KEY, 2, 0).id for name in "ab"]
    for name in "ab":
        book.promise(name)
        book.finish(name, [1], 0)
    for now, (sender, kind, key, claim, which, attempt) in enumerate(events):
        fields = (key, claim, [*ids, ""][which]) if kind is not m.Check else (key, claim, [*ids, "x"][which], attempt)
        book.receive(sender, kind(*fields), now)
        if wire.sent and isinstance(wire.sent[-1][1], m.Confirm):
            assert (key, attempt) == (KEY, 0) and book.get("ab"[which])
        require_sendable(wire)
        book.tick(now)
    book.tick(LATE)
    assert sorted(offer.name for offer in book.take_closed()) == ["a", "b"]


@quick
@given(st.lists(st.tuples(senders, offer_ids)))
def test_a_watcher_hears_of_its_own_offer_only_and_for_one_lease(watches):
    wire = Wire()
    announcer, chunk = Announcer(wire.context, 2), PrefillChunk("transfer", "offer", 0, READY.table)
    for sender, offer in watches:
        announcer.receive(sender, m.Watch(offer), 0)
    require_sendable(wire)
    announcer.computed(chunk, [0])
    assert {to for to, _ in wire.sent} == {sender for sender, offer in watches if offer == "offer"}
    require_sendable(wire)
    announcer.tick(TIMING.lease + 1)
    announcer.computed(chunk, [1])
    assert wire.sent == []
