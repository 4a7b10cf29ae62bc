"""The store's worker half. The model thread only queues jobs, except that it waits for a load inside its own step."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from vllm_ascend_kv.connectors import engine
from vllm_ascend_kv.connectors.metadata import Completions, WorkerReports
from vllm_ascend_kv.connectors.store.metadata import StoreMetadata, TierDescription
from vllm_ascend_kv.memory.device import Event
from vllm_ascend_kv.metrics import Recorder
from vllm_ascend_kv.options.connectors import StoreOptions
from vllm_ascend_kv.options.mooncake_json import pool_settings
from vllm_ascend_kv.store.host import HostTier
from vllm_ascend_kv.store.jobs import CopyJob, DeviceBlock, JobReport
from vllm_ascend_kv.store.pool.transfers import PoolTransfers
from vllm_ascend_kv.threads import DaemonExecutor

if TYPE_CHECKING:
    from vllm.config import VllmConfig


# vllm-ascend can treat a run of up to this many tokens as decoding, for which some layers call no hook.
MAX_DECODE_TOKENS = 16
# With nothing else to do, a step waits this long for a load, where vLLM would spin and slow the load down.
IDLE_SECONDS = 0.01
# In place of a layer's name: all the layers that must be loaded before the forward pass starts.
_BEFORE_FORWARD = ""


class StoreWorker:
    """One rank's host tier. Unless it is `keyed`, it only holds preempted requests: no pool, no device memory.

    1. `swap_out` copies the blocks of preempted requests to the host before the step can overwrite them.
    2. `begin_step` starts the step's fetches from the pool and its loads to the device.
    3. `before_forward` and `before_layer` wait for the loads that this very step reads.
    4. `after_layer` and `end_step` queue the saves to the host, and `end_step` the publishing to the pool.
    5. `take_completions` and `take_reports` tell the scheduler which jobs have ended.

    Only the model's thread calls its methods. The threads "load" and "save" run the copies, and `PoolTransfers` has
    threads of its own. They report through futures, `_progress` and `PoolTransfers.take_reports`.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        cache: engine.LocalCache,
        options: StoreOptions,
        recorder: Recorder,
        keyed: bool = True,
    ) -> None:
        self._vllm_config, self._options, self._recorder = vllm_config, options, recorder
        self._layout, self._device = cache.layout, cache.device
        memory = engine.host_memory(vllm_config, cache, options)
        self._host = HostTier(cache.layout, cache.device, cache.regions, cache.tensors, memory)
        self._layers = list(self._host.layers)  # In the model's order.
        self._progress = threading.Event()  # Set when a load or a pool transfer ends.
        self._pool_transfers: PoolTransfers | None = None
        self._must_start = keyed
        self._loading = DaemonExecutor("load", enter=cache.device.enter_thread)
        self._saving = DaemonExecutor("save", enter=cache.device.enter_thread)
        self._copies: list[tuple[list[Future[None]], list[CopyJob]]] = []  # Jobs under way, with their copies.
        self._completions = Completions()
        self._reports: list[JobReport] = []

        self._step: StoreMetadata | None = None  # From its binding until its saves are queued.
        self._layer_loads: dict[str, Future[None]] = {}  # What this step reads, by layer or `_BEFORE_FORWARD`.
        self._layer_saves: list[Future[None]] = []
        self._save_moves: list[DeviceBlock] = []
        self._saved_layers: set[str] = set()
        self._waited_layers: set[str] = set()
        self._hooked_layers: set[str] | None = None  # Those whose load hook has fired in every long step so far.

    def description(self) -> TierDescription:
        """vLLM asks once every connector of every rank has registered its memory.

        So only now can Ascend connect to the pool, and a rank know which others share its host tier. Buffers on the
        device are made here too, since sleep unmaps whatever is allocated while the cache is being registered.
        """
        if self._must_start:
            self._must_start = False
            self._host.loader.add_buffers()
            self._join_pool()
        memory = self._host.memory
        memory.settle()
        return TierDescription(memory.rank, self._layout, memory.capacity, memory.ranks)

    def _join_pool(self) -> None:
        if settings := pool_settings(self._options):
            self._pool_transfers = PoolTransfers(
                settings,
                engine.host_address(self._options),
                self._device,
                self._host,
                self._options.fetch_seconds,
                self._recorder,
                self._progress.set,
                self._vllm_config.model_config.served_model_name,
            )
            self._pool_transfers.pool.open()

    def close(self) -> None:
        self._loading.close()
        self._saving.close()
        self._host.close()
        if self._pool_transfers:
            self._pool_transfers.close()

    def swap_out(self, step: StoreMetadata) -> None:
        """The model thread has to wait here: vLLM may have given these blocks to other requests of this step."""
        if step.swap_outs:
            jobs, step.swap_outs = step.swap_outs, []  # A runner may call this twice.
            self._device.record_event().synchronize()
            self._host.save([move for job in jobs for move in job.moves], self._layers)
            self._reports += [JobReport(job.job) for job in jobs]

    def begin_step(self, step: StoreMetadata) -> None:
        self.end_step()  # Not every runner ends every step.
        self._step = step
        self._layer_saves = []
        self._saved_layers, self._waited_layers = set(), set()
        self._progress.clear()
        self._save_moves = [move for save in step.saves for move in save.moves]
        self._reports += [
            JobReport(job.job, frozenset(item.slot for item in job.items)) for job in step.dropped_publishes
        ]
        if self._pool_transfers:
            if not self._pool_transfers.pool.available:
                self._recorder.record("pool_unavailable_steps_total")
            if step.catalog:
                self._pool_transfers.use(step.catalog)
            for fetch in step.fetches:
                self._pool_transfers.fetch(fetch)
        if step.loads:
            self._start_loads(step)
        if not step.longest_run:
            self.end_step()
        if step.idle and self._is_loading() and not self._collect():
            self._progress.wait(IDLE_SECONDS)

    def _is_loading(self) -> bool:
        fetching = self._pool_transfers is not None and self._pool_transfers.is_fetching
        return fetching or any(copies[0].request_id for _, copies in self._copies)

    def _start_loads(self, step: StoreMetadata) -> None:
        # An earlier step may still be writing to blocks that have changed hands.
        event = self._device.record_event()
        for load in step.loads:
            if load.request_id:  # Its request waits for it, outside the batch.
                self._track_load([self._load(event, load.moves, self._layers)], [load])
        if not (in_this_step := [load for load in step.loads if not load.request_id]):
            return
        moves = [move for load in in_this_step for move in load.moves]
        hooked = self._layers_to_load_late(step)
        late = [name for name in self._layers if name in hooked]
        early = [name for name in self._layers if name not in late]
        self._layer_loads = {_BEFORE_FORWARD: self._load(event, moves, early)}
        self._layer_loads |= {name: self._load(event, moves, [name]) for name in late}
        self._track_load(list(self._layer_loads.values()), in_this_step)

    def _track_load(self, futures: list[Future[None]], loads: list[CopyJob]) -> None:
        started = time.monotonic()

        def ended(_: object) -> None:
            self._recorder.record("transfer_seconds", time.monotonic() - started, "host")
            self._progress.set()

        self._recorder.record("bytes_total", sum(self._host.nbytes(load.moves) for load in loads), "host")
        futures[-1].add_done_callback(ended)
        self._copies.append((futures, loads))

    def _layers_to_load_late(self, step: StoreMetadata) -> set[str]:
        """The layers that can load during the forward pass, being sure to call their hook. A full graph calls none."""
        graphs = self._vllm_config.compilation_config.cudagraph_mode
        if step.shortest_run_after_load <= MAX_DECODE_TOKENS or (graphs and graphs.mixed_mode().name == "FULL"):
            return set()
        return self._hooked_layers or set()

    def _load(self, event: Event, moves: list[DeviceBlock], layers: list[str]) -> Future[None]:
        def load() -> None:
            event.synchronize()
            self._host.load(moves, layers)

        return self._loading.submit(load)

    def before_forward(self) -> None:
        if first := self._layer_loads.get(_BEFORE_FORWARD):
            first.result()

    def before_layer(self, name: str) -> None:
        self._waited_layers.add(name)
        if not name:  # The hook does not say which layer follows, so all must be there.
            self._finish_layer_loads()
        elif name in self._layer_loads:
            self._layer_loads[name].result()

    def _finish_layer_loads(self) -> None:
        loads, self._layer_loads = self._layer_loads, {}
        for future in loads.values():
            future.result()

    def after_layer(self, name: str) -> None:
        """A repeated hook copies again, since the first may have followed only part of the batch."""
        if self._step and self._save_moves and name in self._host.layers:
            self._save([name])

    def _save(self, layers: list[str]) -> None:
        event, moves = self._device.record_event(), self._save_moves

        def save() -> None:
            event.synchronize()
            self._host.save(moves, layers)

        self._saved_layers.update(layers)
        self._layer_saves.append(self._saving.submit(save))

    def end_step(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        if len(self._layer_loads) > 1 and not self._waited_layers:
            raise RuntimeError("the model ran without waiting for its layers' KV; turn the option 'use_layerwise' off")
        self._finish_layer_loads()
        if step.longest_run > MAX_DECODE_TOKENS:
            known = self._hooked_layers
            self._hooked_layers = set(self._waited_layers) if known is None else known & self._waited_layers
        if step.saves:
            self._save([name for name in self._layers if name not in self._saved_layers])
            self._copies.append((self._layer_saves, step.saves))
        if self._pool_transfers:
            for publish in step.publishes:
                self._pool_transfers.publish(publish, self._layer_saves)

    def _collect(self) -> bool:
        """Gather the jobs that have ended, and say whether there is anything to report.

        A copy fails only if the device does, so its error is raised here and ends the engine.
        """
        for futures, copies in [pair for pair in self._copies if pair[0][-1].done()]:
            self._copies.remove((futures, copies))
            for future in futures:
                future.result()
            self._reports += [JobReport(copy.job) for copy in copies]
            self._completions.received.update(copy.request_id for copy in copies if copy.request_id)
        if self._pool_transfers:
            self._reports += self._pool_transfers.take_reports()
        return bool(self._reports)

    def take_completions(self) -> Completions:
        self._collect()
        completions, self._completions = self._completions, Completions()
        return completions

    def take_reports(self) -> WorkerReports | None:
        reports, self._reports = self._reports, []
        return WorkerReports(reports) if reports else None
