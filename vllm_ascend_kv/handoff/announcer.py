"""P's worker: tells those who watch an offer how far each layer has come."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.handoff.context import ProtocolContext
from vllm_ascend_kv.handoff.messages import BlockTable, Ready, Watch

MAX_WATCHES = 65536


class PrefillChunk(NamedTuple):
    """One step's share of a prefill. When a layer has run, it holds the first `table.tokens` tokens."""

    transfer: str
    offer: str
    attempt: int
    table: BlockTable


@dataclass
class _OfferProgress:
    attempt: int
    tokens: list[int]
    table: BlockTable


class Announcer:
    def __init__(self, context: ProtocolContext, num_layers: int) -> None:
        self._context, self._num_layers = context, num_layers
        self._progress: dict[str, _OfferProgress] = {}
        self._watchers: dict[str, dict[Peer, float]] = {}
        self._num_watches = 0

    def computed(self, chunk: PrefillChunk, layers: Iterable[int]) -> list[int]:
        """The device has finished these layers. Chunks arrive in the order of their steps. Returns the new ones."""
        progress = self._progress.get(chunk.offer)
        new_table = progress is None or progress.table is not chunk.table
        if progress is None or progress.attempt != chunk.attempt:
            progress = self._progress[chunk.offer] = _OfferProgress(chunk.attempt, [0] * self._num_layers, chunk.table)
        progress.table = chunk.table
        advanced = [layer for layer in layers if progress.tokens[layer] < chunk.table.tokens]
        for layer in advanced:
            progress.tokens[layer] = chunk.table.tokens
        if advanced and (watchers := self._watchers.get(chunk.offer)):
            ready = Ready(chunk.offer, chunk.attempt, list(progress.tokens), chunk.table if new_table else None)
            for watcher in watchers:
                self._context.send(watcher, ready)
        return advanced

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
            self._context.send(sender, Ready(message.offer, progress.attempt, list(progress.tokens), progress.table))
        else:
            self._context.send(sender, Ready(message.offer))

    def tick(self, now: float) -> None:
        oldest = now - self._context.timing.lease
        self._watchers = {
            offer: live
            for offer, watchers in self._watchers.items()
            if (live := {peer: heard for peer, heard in watchers.items() if heard >= oldest})
        }
        self._num_watches = sum(map(len, self._watchers.values()))
