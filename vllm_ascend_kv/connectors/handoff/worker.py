"""The worker half of the hand-off connectors. The model thread only enqueues; other threads do the rest."""

from __future__ import annotations

import functools
import json
import threading
import time
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from vllm_ascend_kv.connectors import engine, quantised
from vllm_ascend_kv.connectors.handoff.metadata import HandoffHandshake, HandoffMetadata
from vllm_ascend_kv.connectors.metadata import Completions, WorkerReports
from vllm_ascend_kv.connectors.store.worker import StoreWorker
from vllm_ascend_kv.control.channel import Channel, OtherVersion, Peer
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.handoff import messages
from vllm_ascend_kv.handoff.announcer import Announcer, PrefillChunk
from vllm_ascend_kv.handoff.context import ProtocolContext, Timing
from vllm_ascend_kv.handoff.layer_watcher import LayerWatcher
from vllm_ascend_kv.handoff.load import ABORTED, Cancellable, LayerRead, Load, LoadOrder
from vllm_ascend_kv.handoff.loader import Loader
from vllm_ascend_kv.memory.clearing import DraftClearer
from vllm_ascend_kv.metrics import Failure, Recorder
from vllm_ascend_kv.options.connectors import HandoffOptions, StoreOptions
from vllm_ascend_kv.options.parsing import log_once
from vllm_ascend_kv.transport.mover import Mover, ReadError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


# vLLM polls a waiting load with empty steps, which take most of a core. An idle worker stretches each by this much.
IDLE_WAIT_SECONDS = 0.005


class HandoffWorker:
    """One rank's announcer (on P) and loader (on D). With `swaps`, it also has a host tier for preempted requests.

    1. `begin_step` queues the step's load orders, and notes the chunks that the step computes for P's offers.
    2. On P, `layer_done` and `end_step` record device events. As each passes, `_announce` tells D of the layers.
    3. On D, the loader reads each layer that P announces, and `_load_ended` notes the result.
    4. `take_completions` reports the loads that have ended to vLLM.

    `sleep` closes the mover, which holds the cache's registration. `wake` opens another, with a new endpoint.

    | Thread | Calls |
    |---|---|
    | The model's | The public methods. It never takes `_lock` |
    | The layer watcher's | `_apply`, `_announce`, `_announce_endpoint` |
    | The control channel's | `_receive`, `_tick` |
    | The mover's | `_read_ended` |

    `_lock` guards the announcer and the loader, which calls `_start_read` and `_load_ended` under it.
    `_completions_lock` guards what the model's thread takes from them.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        cache: engine.LocalCache,
        options: HandoffOptions,
        recorder: Recorder,
        layerwise: bool,
        swaps: bool = False,
    ) -> None:
        tier = StoreOptions(host_size=options.host_size, share_host_tier=options.share_host_tier)
        self._swap = StoreWorker(vllm_config, cache, tier, recorder, keyed=False) if swaps else None
        config = vllm_config.kv_transfer_config
        trust = Trust.from_environment()
        host = engine.host_address(options)
        self._cache, self._recorder = cache, recorder
        self._trace_file = options.trace_file
        self._is_first_rank = vllm_config.parallel_config.rank == 0
        # With micro-batches a layer's hook fires once for each, so it does not mean that the layer is done.
        layerwise &= not vllm_config.parallel_config.use_ubatching
        self._hooked_layers = {layer.name: (index,) for index, layer in enumerate(cache.layout.layers) if layerwise}
        self._open_mover = functools.partial(
            Mover, options, host, trust, cache.device, cache.regions, cache.tensors, cache.layout,
            serves=config.is_kv_producer, reads=config.is_kv_consumer,
        )  # fmt: skip
        self._mover = self._open_mover()
        self._drafts = DraftClearer(cache.layout, cache.device, cache.by_layer)
        self._channel = Channel(messages.HandoffMessage, host, options.port_range(), trust)
        context = ProtocolContext(self._channel.send, Timing(options.lease_seconds, options.offer_seconds), recorder)
        # Where several of P's ranks hold the same bytes, this makes D's ranks and engines choose different ones.
        spread = cache.tp_rank + zlib.crc32(config.engine_id.encode())
        self._lock = threading.Lock()
        self._announcer = Announcer(context, len(cache.layout.layers))
        quantisers = quantised.quantisers(vllm_config, cache.layout)
        self._loader = Loader(context, cache.layout, spread, self._start_read, self._load_ended, quantisers)
        self._completions = Completions()
        self._completions_lock = threading.Condition()
        self._unreported_loads: set[str] = set()
        self._idle = False
        self._layer_watcher = LayerWatcher(cache.device, len(cache.layout.layers), self._announce)
        self._channel.start(self._receive, self._tick)
        if self._trace_file:
            open(self._trace_file, "a").close()

    def description(self) -> HandoffHandshake:
        rank = messages.RankDescription(self._channel.me, self._mover.endpoint, self._cache.layout)
        return HandoffHandshake(msgspec.msgpack.encode(rank), self._swap.description() if self._swap else None)

    def swap_out(self, step: HandoffMetadata) -> None:
        if self._swap and step.swap:
            self._swap.swap_out(step.swap)

    def before_forward(self) -> None:
        if self._swap:
            self._swap.before_forward()

    def take_reports(self) -> WorkerReports | None:
        return self._swap.take_reports() if self._swap else None

    def begin_step(self, step: HandoffMetadata) -> None:
        if self._swap and step.swap:
            self._swap.begin_step(step.swap)
        self._idle = step.idle and not step.failed_requests
        self._layer_watcher.expect(step.chunks)
        self._unreported_loads.update(order.request_id for order in step.orders)
        if step.orders or step.cancelled_claims or step.closed_offers:
            # An earlier step, or vLLM's zeroing, may still be writing to the blocks that a load is to fill.
            self._layer_watcher.call(functools.partial(self._apply, step), after_device=bool(step.orders))

    def layer_done(self, name: str) -> None:
        """Hooks may be unnamed, repeated, skipped or outside any step. `end_step` covers what they miss."""
        if layers := self._hooked_layers.get(name):
            self._layer_watcher.computed(layers)

    def end_step(self) -> None:
        self._layer_watcher.computed(range(len(self._cache.layout.layers)))
        self._layer_watcher.expect([])

    def take_completions(self) -> Completions:
        self._layer_watcher.errors.check()
        with self._completions_lock:
            if self._idle and self._unreported_loads and not self._completions.received:
                self._completions_lock.wait(IDLE_WAIT_SECONDS)
            completions, self._completions = self._completions, Completions()
            self._idle = False
        self._unreported_loads -= completions.received
        if self._swap:
            completions.received |= self._swap.take_completions().received
        return completions

    def sleep(self) -> None:
        """Let go of the cache. vLLM has drained every transfer, and any that it has not would fail here."""
        self._mover.close()

    def wake(self) -> None:
        if self._mover.is_closed:
            self._mover = self._open_mover()
            self._layer_watcher.call(self._announce_endpoint, after_device=False)

    def _announce_endpoint(self) -> None:
        with self._lock:
            self._announcer.endpoint = self._mover.endpoint

    def _clear_drafts(self, orders: list[LoadOrder]) -> None:
        groups, blocks = self._cache.layout.groups, {group: list[int]() for group in self._drafts.groups}
        for order in orders:
            for group, of_group in blocks.items():
                of_group += groups[group].loaded_blocks(order.blocks[group], order.start, order.stop)
        self._drafts.clear(blocks)

    def _apply(self, step: HandoffMetadata) -> None:
        if step.orders and self._drafts.groups:
            self._clear_drafts(step.orders)
        with self._lock:
            for offer in step.closed_offers:
                self._announcer.forget(offer)
            for order in step.orders:
                self._loader.start(order, time.monotonic())
            for claim in step.cancelled_claims:
                self._loader.cancel(claim)

    def _announce(self, chunks: list[PrefillChunk], layers: list[int]) -> None:
        with self._lock:
            when = time.time()  # Taken first, since D may have read the layers before `computed` returns.
            for chunk in chunks:
                advanced = self._announcer.computed(chunk, layers)
                self._trace("computed", chunk.transfer, ((layer, chunk.table.tokens) for layer in advanced), when)

    def _start_read(self, read: LayerRead) -> Cancellable:
        return self._mover.read(read.endpoint, read.plans, functools.partial(self._read_ended, read))

    def _read_ended(self, read: LayerRead, error: ReadError | None) -> None:
        with self._lock, self._layer_watcher.errors.guard():
            if self._loader.read_ended(read, Failure(error.cause, str(error)) if error else None, time.monotonic()):
                self._trace("received", read.load.order.key.transfer, read.layers.items(), time.time())

    def _load_ended(self, load: Load) -> None:
        order = load.order
        if load.failure is None and self._is_first_rank:
            self._recorder.record("tokens_total", order.stop - order.start, "handoff")
        with self._completions_lock:
            self._completions.received.add(order.request_id)
            if load.failure not in (None, ABORTED):
                self._completions.failed[order.request_id] = order.targets
            self._completions_lock.notify()

    def _receive(self, sender: Peer, message: messages.HandoffMessage | OtherVersion) -> None:
        with self._lock:
            if isinstance(message, messages.Watch):
                self._announcer.receive(sender, message, time.monotonic())
            elif isinstance(message, messages.Ready | messages.Offer | messages.Confirm | messages.Description):
                self._loader.receive(sender, message, time.monotonic())

    def _tick(self) -> None:
        with self._lock, self._layer_watcher.errors.guard():
            self._announcer.tick(time.monotonic())
            self._loader.tick(time.monotonic())

    def _trace(self, event: str, transfer: str, layers: Iterable[tuple[int, int]], when: float) -> None:
        if self._trace_file:
            common = {"event": event, "transfer": transfer, "time": when}
            try:
                with open(self._trace_file, "a") as file:
                    file.write("".join(json.dumps({**common, "layer": i, "tokens": n}) + "\n" for i, n in layers))
            except OSError as error:
                log_once(f"The KV trace is incomplete: {error}")

    def close(self) -> None:
        if self._swap:
            self._swap.close()
        self._layer_watcher.close()
        self._channel.close()
        self._mover.close()
