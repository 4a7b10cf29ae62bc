import msgspec
import pytest

from tests.support.simulation.bench import LAYOUT, ORDER, TIMING, LoaderBench, P, description_of, peer
from tests.support.simulation.memory import NUM_BLOCKS, Shape, layouts_of
from vllm_ascend_kv.handoff import loader
from vllm_ascend_kv.handoff.messages import (
    BlockTable,
    Check,
    Confirm,
    Describe,
    Description,
    Offer,
    OfferState,
    Ready,
    Release,
    Watch,
)
from vllm_ascend_kv.metrics import Failure

READY = Ready("offer", 0, [7, 7], BlockTable(7, [[1, 2]]))


def begun(description=None, layout=LAYOUT):
    bench = LoaderBench(layout)
    bench.loader.start(ORDER, 0)
    bench.loader.receive(P, description or description_of(LAYOUT), 0)
    return bench


def stay_alive(d, seconds, state=OfferState.PROMISED):
    for now in range(int(seconds) + 1):
        d.loader.receive(P, Offer("claim", state, "offer"), now)
        d.loader.receive(peer(0), Ready("offer"), now)
        d.loader.tick(now)


def test_only_the_producers_confirm_after_the_last_read_ends_a_load():
    d = begun()
    d.loader.receive(peer(0), READY, 0)
    d.loader.receive(P, Confirm("claim", 0), 0)
    assert d.take(Check) == []
    d.finish_reads()
    assert d.take() == [Check(ORDER.key, "claim", "offer", 0)]
    d.loader.receive(peer(0), Confirm("claim", 0), 0)
    d.loader.receive(P, Confirm("claim", 1), 0)
    assert d.outcomes == []
    for _ in range(2):
        d.loader.receive(P, Confirm("claim", 0), 0)
    assert d.outcomes == ["loaded"]


def test_a_cancelled_load_ends_when_it_is_quiet():
    d = begun()
    d.loader.receive(peer(0), READY, 0)
    d.loader.cancel("claim")
    d.loader.tick(TIMING.patience * 2)
    assert d.outcomes == []
    d.reads[0].handle.cancel.assert_called_once()
    d.finish_reads()
    assert d.outcomes == ["aborted"]


def test_a_failed_rank_releases_the_claim_so_that_the_others_stop_waiting():
    d = begun()
    d.loader.receive(peer(0), READY, 0)
    d.loader.read_ended(d.reads[0], Failure("checksum", "damaged"), 0)
    assert d.take(Release) == [Release(ORDER.key, "claim", "offer")]
    assert d.outcomes == ["checksum"]


def test_a_rank_without_kv_is_confirmed_at_once():
    d = begun(layout=msgspec.structs.replace(LAYOUT, layers=()))
    assert d.take(Check)
    d.loader.receive(P, Confirm("claim", 0), 0)
    assert d.outcomes == ["loaded"]


def test_an_attempt_withdrawn_before_the_order_is_not_waited_for_long():
    d = begun()
    stay_alive(d, TIMING.resume + 1, OfferState.WITHDRAWN)
    assert d.outcomes == ["preempted"]


def test_a_producer_that_never_describes_itself_is_not_waited_for_long():
    d = LoaderBench()
    d.loader.start(ORDER, 0)
    stay_alive(d, TIMING.lease + 1)
    assert d.outcomes == ["peer_silent"]


def test_a_live_producer_is_waited_for_until_patience_ends():
    d = begun()
    stay_alive(d, TIMING.patience + 1)
    assert d.outcomes == ["timeout"]


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [7]},
        {"table": BlockTable(7, [[1, NUM_BLOCKS]])},
        {"table": BlockTable(7, [[1, 0]])},
        {"table": BlockTable(7, [[1]])},
        {"table": BlockTable(7, [])},
    ],
)
def test_blocks_and_layers_outside_the_layout_are_refused(change):
    d = begun()
    d.loader.receive(peer(0), msgspec.structs.replace(READY, **change), 0)
    assert (d.outcomes, d.reads) == (["bad_message"], [])


def test_a_missing_or_doubled_rank_is_refused():
    first, second = description_of(*layouts_of(Shape(tp=2))).ranks
    assert begun(Description((first,))).outcomes == ["incompatible"]
    assert begun(Description((first, msgspec.structs.replace(second, peer=first.peer)))).outcomes == ["bad_message"]


def test_siblings_share_one_description_and_one_watch():
    d = LoaderBench()
    for i in range(5):
        d.loader.start(ORDER._replace(claim=str(i)), 0)
    assert d.take() == [Describe()]
    d.loader.receive(P, description_of(LAYOUT), 0)
    d.take()
    d.loader.tick(1)
    assert d.take(Watch) == [Watch("offer")]


def test_remembered_producers_are_limited(monkeypatch):
    monkeypatch.setattr(loader, "MAX_PRODUCERS", 2)
    d = LoaderBench()
    for now, producer in enumerate([1, 2, 1, 3, 1, 2]):
        d.loader.start(ORDER._replace(claim=str(now), producer=peer(producer)), now)
        d.loader.receive(peer(producer), description_of(LAYOUT), now)
        d.loader.tick(now)
    assert [to for to, message in d.sent if message == Describe()] == [peer(1), peer(2), peer(3), peer(2)]
