"""The simulation's clock, network and processes."""

import heapq
import itertools
import logging
import random
from contextlib import contextmanager
from typing import NamedTuple

from vllm_ascend_kv.control.channel import Codec, Peer
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.handoff.context import ProtocolContext, Timing
from vllm_ascend_kv.handoff.messages import HandoffMessage
from vllm_ascend_kv.metrics import Recorder

TIMING = Timing()
TICK_SECONDS = 1.0
FOREVER = float("inf")


class Violation(AssertionError):
    """A schedule has broken one of the protocol's guarantees."""


def require(condition, problem):
    if not condition:
        raise Violation(problem)


@contextmanager
def replayable(module, seed):
    """Runs one schedule without its logs. An error says how to see it again."""
    logging.disable(logging.CRITICAL)
    try:
        yield
    except Exception as error:
        error.add_note(f"To replay it: python -m tests.support.simulation.{module} {seed}")
        raise
    finally:
        logging.disable(logging.NOTSET)


class Weather(NamedTuple):
    """The chance of each fault, for every message or read."""

    loss: float = 0.0
    duplication: float = 0.0
    delay: float = 0.0  # Delayed messages are overtaken.
    longest_delay: float = 0.0
    read_error: float = 0.0


class World:
    """A simulated clock, a queue of events, and the seeded randomness of one schedule."""

    def __init__(self, seed, trace=None):
        self.random = random.Random(seed)
        self.now = 0.0
        self.weather = Weather()
        self.processes = {}  # The latest at each address.
        self.encodes = False  # Whether messages go through the real codec.
        self.trace = trace
        self._events = []
        self._numbers = itertools.count()

    def chance(self, probability):
        return probability and self.random.random() < probability

    def latency(self, usual=0.002):
        longest = self.weather.longest_delay if self.chance(self.weather.delay) else usual
        return longest * self.random.random()

    def after(self, seconds, process, action, *arguments):
        """A frozen process acts when it thaws, and a dead one never. With None, the action is nobody's."""
        heapq.heappush(self._events, (self.now + seconds, next(self._numbers), process, action, arguments))

    def run(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, process, action, arguments = heapq.heappop(self._events)
            if process is None or process.stopped_until <= self.now:
                if self.trace:
                    self.trace(f"{self.now:9.4f} {process or 'world'} {action.__name__}{arguments}")
                action(*arguments)
            elif process.stopped_until < FOREVER:
                thaw = process.stopped_until, next(self._numbers), process, action, arguments
                heapq.heappush(self._events, thaw)


class Process:
    """Ticks only while it is `busy`, so a schedule ends when nothing is left to do."""

    def __init__(self, world, address, boot):
        self.world, self.peer = world, Peer(address, boot)
        self.context = ProtocolContext(self.send, TIMING, Recorder())
        self.stopped_until = 0.0
        self._ticking = False
        self._arrivals = {}
        world.processes[address] = self

    def __repr__(self):
        return f"{type(self).__name__}({self.peer.address} {self.peer.boot})"

    @property
    def dead(self):
        return self.stopped_until == FOREVER

    def stop(self, seconds):
        self.stopped_until = max(self.stopped_until, self.world.now + seconds)

    def send(self, peer, message):
        world, recipient = self.world, self.world.processes[peer.address]
        if recipient.peer != peer or world.chance(world.weather.loss):
            return
        if world.encodes:
            frame = Codec(HandoffMessage, self.peer, Trust(None)).encode(peer, message)
            _, message, _ = Codec(HandoffMessage, peer, Trust(None)).decode(frame)
        if not world.weather.delay:
            self.post(recipient, recipient.deliver, self.peer, message)
            return
        for _ in range(2 if world.chance(world.weather.duplication) else 1):
            world.after(world.latency(), recipient, recipient.deliver, self.peer, message)

    def post(self, recipient, action, *arguments):
        """In order and without loss, as between an engine's own processes."""
        now = self.world.now
        arrival = max(now + 0.002 * self.world.random.random(), self._arrivals.get(recipient, 0) + 1e-6)
        self._arrivals[recipient] = arrival
        self.world.after(arrival - now, recipient, action, *arguments)

    def deliver(self, sender, message):
        self.receive(sender, message)
        self.wake()

    def wake(self):
        if not self._ticking:
            self._ticking = True
            self.world.after(TICK_SECONDS * self.world.random.random(), self, self._tick)

    def _tick(self):
        self.tick()
        self._ticking = self.busy()
        if self._ticking:
            self.world.after(TICK_SECONDS, self, self._tick)
