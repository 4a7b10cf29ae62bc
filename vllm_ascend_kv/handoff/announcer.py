"""P's worker: tells D's workers how many tokens each layer of an offer holds.

1. A worker of D subscribes to an offer with `Watch`. The answer is a `Ready` with the progress so far.
2. Whenever the device has finished more layers, `computed` sends every subscriber a new `Ready`.
3. After a preemption the chunks carry a higher attempt number, and the progress starts again from zero.
4. A subscription ends when D has not repeated its `Watch` for a lease, or when the offer closes (`forget`).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.handoff.context import ProtocolContext
from vllm_ascend_kv.handoff.messages import BlockTable, Ready, Watch
from vllm_ascend_kv.transport.messages import Endpoint

MAX_WATCHES = 65536


class PrefillChunk(NamedTuple):
    """One step's share of a prefill. When a layer has run, it holds the first `table.tokens` tokens."""

    transfer: str
    offer: str
    attempt: int
    table: BlockTable


@dataclass
class _OfferProgress:
    """How far this worker has computed one offer's prompt in the current attempt."""

    attempt: int
    tokens: list[int]  # By layer.
    table: BlockTable


class Announcer:
    """The progress and the subscribers of every offer on one of P's workers.

    Not thread-safe: the layer watcher's thread (`computed`, `forget`) and the channel's thread (`receive`, `tick`)
    call it under the worker's lock.
    """

    def __init__(self, context: ProtocolContext, num_layers: int) -> None:
        self._context, self._num_layers = context, num_layers
        self.endpoint: Endpoint | None = None  # Set once it differs from the one that P's scheduler describes.
        self._progress: dict[str, _OfferProgress] = {}
        self._watchers: dict[str, dict[Peer, float]] = {}  # By offer id: when each subscriber was last heard.
        self._num_watches = 0

    def computed(self, chunk: PrefillChunk, layers: Iterable[int]) -> list[int]:
        """Announce that the device has finished `layers` for this chunk. Returns those that thereby hold more tokens.

        Chunks must arrive in the order of their steps.
        """
        progress = self._progress.get(chunk.offer)
        is_new_table = progress is None or progress.table is not chunk.table
        if progress is None or progress.attempt != chunk.attempt:
            progress = self._progress[chunk.offer] = _OfferProgress(chunk.attempt, [0] * self._num_layers, chunk.table)
        progress.table = chunk.table
        advanced = [layer for layer in layers if progress.tokens[layer] < chunk.table.tokens]
        for layer in advanced:
            progress.tokens[layer] = chunk.table.tokens
        if advanced and (watchers := self._watchers.get(chunk.offer)):
            ready = self._ready(chunk.offer, progress, is_new_table)
            for watcher in watchers:
                self._context.send(watcher, ready)
        return advanced

    def _ready(self, offer: str, progress: _OfferProgress, with_table: bool) -> Ready:
        table, endpoint = (progress.table, self.endpoint) if with_table else (None, None)
        return Ready(offer, progress.attempt, list(progress.tokens), table, endpoint)

    def forget(self, offer: str) -> None:
        self._progress.pop(offer, None)
        self._num_watches -= len(self._watchers.pop(offer, ()))

    def receive(self, sender: Peer, message: Watch, now: float) -> None:
        """A watch can come before the step that begins its offer, so an unknown offer is no error."""
        if sender not in self._watchers.get(message.offer, ()):
            if self._num_watches >= MAX_WATCHES:
                return
            self._num_watches += 1
        self._watchers.setdefault(message.offer, {})[sender] = now
        if progress := self._progress.get(message.offer):
            self._context.send(sender, self._ready(message.offer, progress, with_table=True))
        else:
            self._context.send(sender, Ready(message.offer))

    def tick(self, now: float) -> None:
        """Drop the subscribers that have been silent for a lease."""
        oldest = now - self._context.timing.lease
        self._watchers = {
            offer: live
            for offer, watchers in self._watchers.items()
            if (live := {peer: heard for peer, heard in watchers.items() if heard >= oldest})
        }
        self._num_watches = sum(map(len, self._watchers.values()))
