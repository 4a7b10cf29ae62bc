"""One rank: vllm-ascend's worker makes the cache and the connector, and a step calls only the connector."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch_npu import streams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.platforms import current_platform
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from benchmarks.ascend.engines import pattern
from benchmarks.ascend.engines.process import Failed
from benchmarks.ascend.vendor import operators
from benchmarks.ascend.vendor.device import device, sleep_until

POLL_SECONDS = 0.0004  # vLLM's own interval between polls for finished transfers.
LINGER_SECONDS = 0.02


@dataclass
class Usage:
    """What one rank's connector has used since `begin`."""

    host_seconds: float
    model_thread_seconds: float
    device_tasks: int
    loaded_at: float
    core_wait_seconds: float


def _waited_for_a_core():
    """In all threads of this process. It shows how much other work has disturbed a run."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


class Rank:
    """Lives in a `Remote`, whose main thread is the model thread."""

    def __init__(self, config, rank, rendezvous, board):
        self._rank, self._board, self._is_prefill = rank, board, config.kv_transfer_config.is_kv_producer
        self._clock = device().clock
        self._clock.moves_bytes = False  # The weights are never read, and zeroing the cache would take its memory.
        self._worker = WorkerWrapperBase(rpc_rank=0)
        arguments = {"vllm_config": config, "rank": rank, "local_rank": rank, "is_driver_worker": rank == 0}
        self._worker.init_worker(all_kwargs=[arguments | {"distributed_init_method": rendezvous}])
        self._worker.global_rank = rank
        self._worker.init_device()
        self._worker.load_model()
        current_platform.update_block_size_for_backend(config)
        self._config, self._layers = config, config.compilation_config.static_forward_context
        for layer in self._layers.values():
            if hasattr(layer, "k_cache_scale"):  # As a C8 checkpoint and a first forward pass would leave it.
                channels = layer.num_kv_heads * layer.head_size
                for scale, offset in (
                    (layer.k_cache_scale, layer.k_cache_offset),
                    (layer.v_cache_scale, layer.v_cache_offset),
                ):
                    scale.data = scale.new_full((channels,), pattern.C8_SCALE)
                    offset.data = offset.new_zeros(channels)
                layer.impl._prepare_c8_scales(layer, layer.k_cache_scale.device)

    def _places(self):
        parallel, places = self._config.parallel_config, {}
        heads, ranks = self._config.model_config.get_total_num_kv_heads(), parallel.tensor_parallel_size
        dcp = parallel.decode_context_parallel_size
        for index, group in enumerate(self._worker.model_runner.kv_cache_config.kv_cache_groups):
            for name, spec in group.kv_cache_specs.items():
                is_state = hasattr(spec, "shapes")
                shard = self._rank if is_state else self._rank * min(heads, ranks) // ranks
                place = self._caches[name], index, group.block_size, is_state, shard, self._rank % dcp, dcp
                places[name] = pattern.Place(*place)
        return {name: places[name] for name in self._caches}

    def call(self, method, *args, **kwargs):
        return getattr(self._worker, method)(*args, **kwargs)

    def begin(self, load):
        self._load, self._connector = load, get_kv_transfer_group()
        self._caches = {name: layer.kv_cache for name, layer in self._layers.items() if hasattr(layer, "kv_cache")}
        operators.note_cache(self._caches.values())
        self._clock.moves_bytes = load.moves_bytes
        self._waited = _waited_for_a_core()
        self._clock.tasks = self._clock.host_correction = self._model_thread = self._loaded_at = 0
        self._other_threads = time.process_time() - time.thread_time()

    def usage(self):
        other_threads = time.process_time() - time.thread_time() - self._other_threads
        host = other_threads + self._model_thread + self._clock.host_correction
        return Usage(
            host, self._model_thread, int(self._clock.tasks), self._loaded_at, _waited_for_a_core() - self._waited
        )

    def _timed(self, function, *args):
        began = time.thread_time()
        result = function(*args)
        self._model_thread += time.thread_time() - began
        return result

    @torch.inference_mode()
    def step(self, output, lingers):
        """In the order of vLLM's model runner. With `lingers` the scheduler has nothing to do until a load ends."""
        self._timed(self._before_forward, output)
        self._forward(output)
        self._timed(self._after_forward, output)
        if self._is_prefill:
            streams.default.synchronize()  # Sampling waits for the last layer.
        results = self._timed(self._connector.get_transfer_results, output.finished_req_ids)
        deadline = time.monotonic() + LINGER_SECONDS
        while lingers and not results.finished_recving and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            results = self._connector.get_transfer_results(set())
        if results.finished_recving:  # A reordering kernel may still be under way.
            self._loaded_at = max(time.monotonic(), self._clock.idle_at)
        ids = list(output.num_scheduled_tokens)
        reports = self._timed(self._reports, results)
        if reports.failed_recving or reports.invalid_block_ids:
            raise Failed("a load failed")
        return ModelRunnerOutput(ids, sampled_token_ids=[[0] for _ in ids], kv_connector_output=reports)

    def _before_forward(self, output):
        self._connector.handle_preemptions(output.kv_connector_metadata)
        self._connector.bind_connector_metadata(output.kv_connector_metadata)
        if output.has_sync_kv_loads:
            self._connector.start_load_kv(None)

    def _forward(self, output):
        if output.scheduled_new_reqs and self._is_prefill:
            self._prefill(output)
        elif self._load.moves_bytes:
            for request in output.scheduled_new_reqs:
                pattern.check(self._places(), request)

    def _after_forward(self, output):
        self._connector.finish_forward()
        if not output.has_sync_kv_loads:
            self._connector.start_load_kv(None)
        self._connector.wait_for_save()

    def _reports(self, results):
        reports = KVConnectorOutput(results.finished_sending or None, results.finished_recving or None)
        reports.failed_recving = results.failed_recving
        reports.invalid_block_ids = self._connector.get_block_ids_with_load_errors()
        reports.kv_connector_worker_meta = self._connector.build_connector_worker_meta()
        reports.kv_connector_stats = self._connector.get_kv_connector_stats()
        self._connector.clear_connector_metadata()
        return reports

    def _prefill(self, output):
        """The device finishes layers by a timetable, and the host launches each while the one before it runs."""
        load = self._load
        if output.total_num_scheduled_tokens < load.requests * (load.tokens - 1):
            raise Failed(f"P took only {output.total_num_scheduled_tokens} tokens in its step")
        for request in output.scheduled_new_reqs if load.moves_bytes else ():
            pattern.write(self._places(), request)
        self._board.arrived.release()
        self._board.released.acquire()
        start = self._board.state.start
        for index, (name, cache) in enumerate(self._caches.items()):
            sleep_until(start + max(index - 1, 0) * load.pace)
            streams.default.idle_at = max(streams.default.idle_at, start + (index + 1) * load.pace)
            self._timed(self._hooks, name, cache)

    def _hooks(self, name, cache):
        self._connector.wait_for_layer_load(name)
        if hasattr(self._connector, "on_kv_cache_written"):
            self._connector.on_kv_cache_written(name)
        self._connector.save_kv_layer(name, cache, None)
