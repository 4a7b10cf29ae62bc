"""Puts one of the hand-off's state machines on a bench, with the test as its peers."""

from unittest.mock import Mock

from tests.support.simulation.memory import Shape, layouts_of
from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.handoff.context import ProtocolContext, Timing
from vllm_ascend_kv.handoff.load import LoadOrder
from vllm_ascend_kv.handoff.loader import Loader
from vllm_ascend_kv.handoff.messages import Description, OfferKey, RankDescription
from vllm_ascend_kv.metrics import Recorder
from vllm_ascend_kv.transport.messages import Endpoint

KEY = OfferKey("transfer", "digest")
FINGERPRINT = {"dtype": "float16"}
TIMING = Timing()
P, D = Peer("127.0.0.1:1", "p"), Peer("127.0.0.1:2", "d")
(LAYOUT,) = layouts_of(Shape())
ORDER = LoadOrder("request", KEY, "claim", P, "offer", 0, 0, 7, [[5, 6]], [5, 6])


def peer(number):
    return Peer(f"127.0.0.1:{100 + number}", "boot")


def description_of(*layouts):
    """Rank i is `peer(i)`."""
    endpoint = Endpoint("modelled", P, P.address, 4096)
    return Description(tuple(RankDescription(peer(i), endpoint, layout) for i, layout in enumerate(layouts)))


class Wire:
    """A `ProtocolContext` that records the messages sent through it."""

    def __init__(self):
        self.sent = []
        self.context = ProtocolContext(lambda *sent: self.sent.append(sent), TIMING, Recorder())

    def take(self, kind=object):
        """The messages of this kind since the last call."""
        sent, self.sent = self.sent, []
        return [message for _, message in sent if isinstance(message, kind)]


class LoaderBench(Wire):
    """A `Loader` whose reads end only when the test says so."""

    def __init__(self, layout=LAYOUT):
        super().__init__()
        self.reads, self.ended = [], []
        self._handle = Mock()
        self.loader = Loader(self.context, layout, 0, self._start_read, self.ended.append)

    def _start_read(self, read):
        self.reads.append(read)
        return self._handle

    def finish_reads(self, now=0):
        while self.reads:
            self.loader.read_ended(self.reads.pop(0), None, now)

    @property
    def outcomes(self):
        return [load.failure.cause if load.failure else "loaded" for load in self.ended]
