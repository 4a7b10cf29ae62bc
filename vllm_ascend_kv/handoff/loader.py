"""D's worker: all its loads, and the layout of each P that they read from.

1. `start` makes a `Load` for an order from D's scheduler.
2. For a P that is new, the loader sends `Describe`. From P's `Description` it works out, once, which of P's ranks and
   tensors this worker reads. The loads of that P then begin.
3. It passes messages, ended reads and the time to each load. `load.py` describes what a load does with them.
4. When a load has ended, the loader forgets it and calls `ended`.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.handoff.context import ProtocolContext, logger
from vllm_ascend_kv.handoff.load import ABORTED, LayerRead, Load, LoadOrder, SourceRank, StartRead
from vllm_ascend_kv.handoff.messages import Confirm, Describe, Description, Offer, Ready
from vllm_ascend_kv.memory.layout import Layout, Unsupported
from vllm_ascend_kv.memory.routes import Quantisers, find_routes
from vllm_ascend_kv.metrics import Failure

MAX_PRODUCERS = 128


class Loader:
    """Runs one worker's loads, and calls `ended` exactly once for each, when no byte of it can still land.

    `spread` picks among ranks of P that hold the same KV, so that D's workers do not all read from one.

    Not thread-safe: the layer watcher's thread (`start`, `cancel`), the channel's thread (`receive`, `tick`) and the
    mover's threads (`read_ended`) call it under the worker's lock. `start_read` and `ended` run under that lock too.
    """

    def __init__(
        self,
        context: ProtocolContext,
        layout: Layout,
        spread: int,
        start_read: StartRead,
        ended: Callable[[Load], None],
        quantisers: Quantisers | None = None,
    ) -> None:
        self._context, self._layout, self._spread = context, layout, spread
        self._start_read, self._ended, self._quantisers = start_read, ended, quantisers
        self._loads: dict[str, Load] = {}  # By claim.
        self._by_offer: dict[str, list[Load]] = {}
        self._producers: OrderedDict[Peer, list[SourceRank] | Failure] = OrderedDict()
        self._asked: set[Peer] = set()  # Producers that were sent `Describe` since the last heartbeat.
        self._next_heartbeat = 0.0

    def start(self, order: LoadOrder, now: float) -> None:
        load = self._loads[order.claim] = Load(self._context, order, self._start_read, now)
        self._by_offer.setdefault(order.offer, []).append(load)
        if order.producer in self._producers:
            self._begin(load, now)
        elif order.producer not in self._asked:
            self._asked.add(order.producer)
            self._context.send(order.producer, Describe())

    def cancel(self, claim: str) -> None:
        if load := self._loads.get(claim):
            with self._working_on(load):
                load.fail(ABORTED)

    def receive(self, sender: Peer, message: Description | Offer | Ready | Confirm, now: float) -> None:
        if isinstance(message, Description):
            self._on_description(sender, message, now)
            return
        if isinstance(message, Ready):
            loads = list(self._by_offer.get(message.offer, ()))
        else:
            loads = [self._loads[message.claim]] if message.claim in self._loads else []
        for load in loads:
            with self._working_on(load):
                load.receive(sender, message, now)

    def read_ended(self, read: LayerRead, failure: Failure | None, now: float) -> bool:
        with self._working_on(read.load):
            return read.load.read_ended(read, failure, now)
        return False  # Reached when `_working_on` has caught an exception.

    def tick(self, now: float) -> None:
        for load in list(self._loads.values()):
            with self._working_on(load):
                load.expire(now)
        if now >= self._next_heartbeat:
            self._next_heartbeat = now + self._context.timing.heartbeat
            self._asked.clear()
            # Each answer to a watch goes to all the offer's loads, so equal messages are sent once.
            heartbeats = (addressed for load in self._loads.values() for addressed in load.heartbeat())
            for peer, message in dict.fromkeys(heartbeats):
                self._context.send(peer, message)

    def _on_description(self, producer: Peer, description: Description, now: float) -> None:
        waiting = [load for load in self._loads.values() if load.needs_sources and load.order.producer == producer]
        if not waiting:
            return
        self._producers[producer] = self._sources(description)
        if len(self._producers) > MAX_PRODUCERS:
            self._producers.popitem(last=False)
        for load in waiting:
            self._begin(load, now)

    def _sources(self, description: Description) -> list[SourceRank] | Failure:
        """The ranks of P that this worker reads from, or why it cannot read from this P."""
        if len({rank.peer for rank in description.ranks}) < len(description.ranks):
            return Failure("bad_message", "two of P's ranks have one address")
        try:
            layouts = [rank.layout for rank in description.ranks]
            routes = find_routes(layouts, self._layout, self._spread, self._quantisers)
        except Unsupported as error:
            return Failure("incompatible", str(error))
        sources: dict[int, SourceRank] = {}
        for route in routes:
            source = sources.setdefault(route.rank, SourceRank(description.ranks[route.rank], {}))
            source.routes.setdefault(route.source_layer, []).append(route)
        return list(sources.values())

    def _begin(self, load: Load, now: float) -> None:
        self._producers.move_to_end(load.order.producer)
        sources = self._producers[load.order.producer]
        with self._working_on(load):
            if isinstance(sources, Failure):
                load.fail(sources)
            else:
                load.begin(sources, now)

    @contextmanager
    def _working_on(self, load: Load) -> Iterator[None]:
        """Wraps every call to a load: an exception fails that load alone, and a load that has ended is retired."""
        try:
            yield
        except Exception as error:
            logger.exception("A KV load met an error")
            load.fail(Failure("internal", repr(error)))
        finally:
            self._retire_if_ended(load)

    def _retire_if_ended(self, load: Load) -> None:
        if load.ended and self._loads.get(load.order.claim) is load:
            del self._loads[load.order.claim]
            self._by_offer[load.order.offer].remove(load)
            if not self._by_offer[load.order.offer]:
                del self._by_offer[load.order.offer]
            self._ended(load)
