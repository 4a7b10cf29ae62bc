"""An engine in this process: vLLM's real scheduler and real connectors for every rank, around a fake model.

    with RigEngine(producer_config, tp=2) as p, RigEngine(consumer_config) as d:
        request = d.submit(prompt, params)
        run(p, d, until=request.is_finished)

A step raises `WrongKV` if the model meets a value that is not its own. vLLM raises if a connector breaks its contract.
"""

import collections
import copy
import itertools
import os
import pickle
import time
from dataclasses import dataclass
from types import SimpleNamespace

os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")

import torch

from vllm_ascend_kv.memory.device import npu_count

if not npu_count():
    os.environ.setdefault("ASCEND_KV_CPU", "paged")

from vllm import SamplingParams
from vllm.config import CacheConfig, KVTransferConfig, ModelConfig, SchedulerConfig, SpeculativeConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.plugins import load_general_plugins
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from harness.rig.fake_model import allocator, layers_of, next_token, prefix_hashes, run_layer, run_tail
from harness.serving.models import model_path
from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.metrics import merge

IS_OLD_VLLM = not hasattr(specs, "KVCacheGroup")
MAX_MODEL_LEN = 4096
_request_numbers = itertools.count()
_model_configs = {}
torch.set_num_threads(1)
load_general_plugins()  # Ours, and on an NPU vllm-ascend's.
kv_cache_utils.init_none_hash(sha256)


@dataclass
class Rank:
    """One worker of an engine: its place in PP, PCP and TP, its layers, their caches and its connector."""

    pp_rank: int
    pcp_rank: int
    tp_rank: int
    layers: tuple
    caches: dict  # Name to (what was registered, its logical views).
    connector: object


class RigEngine:
    """An engine in this process: vLLM's scheduler, and a connector and a fake model for each rank.

    `allocate` is a function like those of `fake_model.allocator`. `partition` gives each PP stage's layer count.

    `hooks` is "named", "unnamed", "repeated" or "none". `configure` may change the `VllmConfig` before it is used.
    `after_layer`, if set later, is called with each layer's name in the middle of a step.
    """

    def __init__(
        self, kv_config, *, layers=None, tp=1, partition=None, block_size=16, num_blocks=128, max_batched_tokens=64,
        max_num_seqs=16, allocate=None, async_scheduling=False, prefix_caching=True, hooks="named", model_seed=0,
        spec_of=None, configure=None, dcp=1, pcp=1, interleave=None,
    ):  # fmt: skip
        self.layers, self.hooks, self.after_layer = layers or layers_of(*["full"] * 4), hooks, None
        self._tp, self._block_size, self._model_seed = tp, block_size, model_seed
        self._spec_of = spec_of or self._default_spec
        partition = partition or (len(self.layers),)
        self.config = config = VllmConfig(
            model_config=copy.copy(_model_config(model_seed)),
            cache_config=CacheConfig(block_size=block_size, enable_prefix_caching=prefix_caching),
            scheduler_config=SchedulerConfig(
                max_model_len=MAX_MODEL_LEN,
                is_encoder_decoder=False,
                max_num_batched_tokens=max_batched_tokens,
                max_num_seqs=max_num_seqs,
                async_scheduling=async_scheduling,
                enable_chunked_prefill=True,
            ),
            kv_transfer_config=KVTransferConfig(**copy.deepcopy(kv_config)),
        )
        config.parallel_config.tensor_parallel_size = tp
        config.parallel_config.world_size = tp * pcp * len(partition)
        config.parallel_config.decode_context_parallel_size = self._dcp = dcp
        config.parallel_config.prefill_context_parallel_size = self._pcp = pcp
        config.parallel_config.cp_kv_cache_interleave_size = self._interleave = interleave or block_size
        config.cache_config.block_size, config.cache_config.num_gpu_blocks = block_size, num_blocks
        config.model_config.get_total_num_kv_heads = lambda: self.layers[0].heads
        if prefix_caching and any(layer.kind == "state" for layer in self.layers):
            config.cache_config.mamba_cache_mode = "align"
        if configure:
            configure(config)
        self._drafted = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
        self._groups = list(dict.fromkeys(map(_group_key, self.layers)))
        self.ranks, self.scheduler = [], None
        try:
            self._start(partition, num_blocks, allocate or allocator())
        except BaseException:
            self.close()
            raise
        self._aggregator = KVOutputAggregator.from_connector(self.scheduler.connector, len(self.ranks))
        self._in_flight, self._depth = collections.deque(), 2 if async_scheduling else 1
        self._states, self._samples = {}, {}
        self.returned_params, self.last_outputs, self.computed_tokens = {}, {}, collections.Counter()

    def _start(self, partition, num_blocks, allocate):
        for pp_rank, end in enumerate(itertools.accumulate(partition)):
            layers = self.layers[end - partition[pp_rank] : end]
            for pcp_rank, tp_rank in itertools.product(range(self._pcp), range(self._tp)):
                config = copy.copy(self.config)
                config.parallel_config = copy.copy(config.parallel_config)
                config.parallel_config.rank = len(self.ranks)
                config.parallel_config.pipeline_parallel_size = len(partition)
                cache_config = self._cache_config(layers, num_blocks)
                connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
                caches = allocate(layers, self._tp, num_blocks, self._block_size)
                self.ranks.append(Rank(pp_rank, pcp_rank, tp_rank, layers, caches, connector))
                connector.register_kv_caches({name: cache for name, (cache, _) in caches.items()})
                getattr(connector, "on_kv_cache_ready", lambda: None)()
        cache_config, cls = (
            self._cache_config(self.layers, num_blocks),
            self.config.scheduler_config.get_scheduler_cls(),
        )
        block_size, hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, self.config)
        if not IS_OLD_VLLM:
            cache_config.hash_block_size = hash_block_size
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_block_size, sha256)
        statistics = {"log_stats" if IS_OLD_VLLM else "collect_stats": True}
        manager = StructuredOutputManager(self.config)
        arguments = {"vllm_config": self.config, "kv_cache_config": cache_config, "structured_output_manager": manager}
        self.scheduler = cls(**arguments, block_size=block_size, hash_block_size=hash_block_size, **statistics)
        self._shake_hands()

    def _shake_hands(self):
        handshakes = {
            (rank.pp_rank, rank.pcp_rank, rank.tp_rank): rank.connector.get_handshake_metadata() for rank in self.ranks
        }
        if handshakes := {rank: metadata for rank, metadata in handshakes.items() if metadata is not None}:
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(pickle.loads(pickle.dumps(handshakes)))

    def _default_spec(self, layer, tp, block_size):
        common = {"num_kv_heads": layer.local_heads(tp), "head_size": layer.head_size, "dtype": torch.bfloat16}
        if layer.kind == "state":
            mode = getattr(self.config.cache_config, "mamba_cache_mode", "none")
            return specs.MambaSpec(
                block_size=block_size if mode == "align" else MAX_MODEL_LEN,
                shapes=((1,),),
                dtypes=(torch.bfloat16,),
                **({"mamba_cache_mode": mode, "num_speculative_blocks": self._drafted} if IS_OLD_VLLM else {}),
            )
        if layer.kind == "window" and IS_OLD_VLLM:
            return specs.SlidingWindowSpec(block_size=block_size, sliding_window=layer.window, **common)
        plain = specs.FullAttentionSpec if IS_OLD_VLLM else specs.AttentionSpec
        return (specs.MLAAttentionSpec if layer.kind == "mla" else plain)(block_size=block_size, **common)

    def _cache_config(self, layers, num_blocks):
        groups = []
        for key in self._groups:
            first = next(layer for layer in self.layers if _group_key(layer) == key)
            spec = self._spec_of(first, self._tp, self._block_size)
            own = {
                each.name: self._spec_of(each, self._tp, self._block_size) for each in layers if _group_key(each) == key
            }
            if IS_OLD_VLLM:
                if layers is not self.layers and len(set(own.values())) > 1:
                    spec = specs.UniformTypeKVCacheSpecs(block_size=spec.block_size, kv_cache_specs=own)
                groups.append(specs.KVCacheGroupSpec(list(own), spec))
                continue
            if first.manager:
                manager = first.manager
            elif first.kind == "window":
                manager = managers.SlidingWindowManager.config(sliding_window=first.window)
            elif first.kind == "ring":
                manager = managers.CircularBufferManager.config()
            elif first.kind == "state":
                manager = managers.MambaManager.config(
                    enable_prefix_caching=spec.block_size != MAX_MODEL_LEN, num_speculative_blocks=self._drafted
                )
            else:
                manager = managers.FullAttentionManager.config()
            is_sharded = first.kind in ("full", "mla")
            groups.append(specs.KVCacheGroup(own, manager, spec.block_size, is_sharded, unprojected_specs=(spec,)))
        return specs.KVCacheConfig(num_blocks=num_blocks, kv_cache_tensors=[], kv_cache_groups=groups)

    def submit(self, prompt, params=None, max_tokens=3, request_id=None, sampling=None, **fields):
        """`fields` go to vLLM's `Request`: cache_salt, lora_request, priority, abort_immediately and so on."""
        extra_args = None if params is None else {"kv_transfer_params": copy.deepcopy(params)}
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra_args, **sampling or {})
        request_id = request_id or f"cmpl-{next(_request_numbers)}-0-{os.urandom(4).hex()}"
        request = Request(request_id, list(prompt), sampling, None, block_hasher=self._hasher, **fields)
        self.scheduler.add_request(request)
        if request.abort_immediately:
            self.abort(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def preempt(self, request):
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(request, time.monotonic())
        if IS_OLD_VLLM:
            self._also_preempted = {request.request_id}
            self.scheduler.prev_step_scheduled_req_ids.discard(request.request_id)

    _also_preempted = frozenset()

    @property
    def busy(self):
        return self.scheduler.has_requests() or bool(self._in_flight)

    @property
    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def block_tables(self, request):
        """For each layer's name, the table that the workers last had, and the tokens in one of its blocks."""
        tables = (
            self._states[request.request_id].tables
            if request.request_id in self._states
            else self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        )
        groups = {layer.name: self._groups.index(_group_key(layer)) for layer in self.layers}
        return {name: (tables[group], self._group_block_size(group)) for name, group in groups.items()}

    def _group_block_size(self, index):
        manager = self.scheduler.kv_cache_manager.coordinator.single_type_managers[index]
        # vllm-ascend 0.23 counts a compressed cache's blocks in rows.
        return manager.block_size * (getattr(manager.kv_cache_spec, "compress_ratio", 1) if IS_OLD_VLLM else 1)

    def sleep(self, reset_connector=True):
        """As vLLM does, but without waiting for the engine to drain. The cache loses its contents."""
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=reset_connector)
        for rank in self.ranks:
            rank.connector.unregister_kv_caches()
            for _, views in rank.caches.values():
                for view in views:
                    view.fill_(9)

    def wake(self):
        for rank in self.ranks:
            rank.connector.restore_kv_caches()
        self._shake_hands()

    def metric(self, name, label=""):
        """A counter's total, a gauge's value or a histogram's observations, as vLLM has received them."""
        return self._samples.get(f"{name}:{label}" if label else name, 0)

    def step(self):
        """Like vLLM's loop, it does nothing while the engine is idle. Returns whether any token was computed."""
        computed = False
        if scheduled := self.scheduler.has_requests():
            output = self._schedule()
            computed = bool(output.total_num_scheduled_tokens)
            self._in_flight.append((output, self._execute(output)))
        if self._in_flight and (len(self._in_flight) >= self._depth or not scheduled or not computed):
            for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                self.returned_params.update({o.request_id: o.kv_transfer_params for o in outputs.outputs if o.finished})
                self.last_outputs.update({o.request_id: o for o in outputs.outputs if o.finished})
                if outputs.scheduler_stats and (stats := outputs.scheduler_stats.kv_connector_stats):
                    self.on_stats(stats)
                    self._add_samples(stats)
        return computed

    def on_stats(self, stats):
        """Replace this to see the connector's statistics as they leave the scheduler."""

    def _schedule(self):
        connector, forced, self._also_preempted = self.scheduler.connector, self._also_preempted, frozenset()
        if not forced:
            return self.scheduler.schedule()
        build = connector.build_connector_meta  # vLLM 0.23 lists only the preemptions that `schedule` itself makes.
        connector.build_connector_meta = lambda output: output.preempted_req_ids.update(forced) or build(output)
        try:
            return self.scheduler.schedule()
        finally:
            del connector.build_connector_meta

    def _add_samples(self, stats):
        children = [child for child in stats.values() if isinstance(child, dict) or hasattr(child, "data")]
        for child in children:
            self._add_samples(child.data if hasattr(child, "data") else child.get("data", child))
        if not children:
            merge(self._samples, stats)

    def _execute(self, output):
        for request_id in output.finished_req_ids:
            self._states.pop(request_id, None)
        drafts = output.scheduled_spec_decode_tokens  # Placeholders, which this model rejects.
        batch = [
            self._advance(each._replace(stop=each.stop - len(drafts.get(each.request_id, ()))))
            for each in compat.scheduled_requests(output)
        ]
        batch.sort(key=lambda state: list(output.num_scheduled_tokens).index(state.id))  # A hit may follow its writer.
        sampled = []
        for state in batch:
            if state.stop == len(state.tokens):
                state.tokens.append(next_token(state.tokens, state.salt))
            sampled.append(state.tokens[state.stop :] if state.stop >= state.prefill_length else [])
        ids = [state.id for state in batch]
        results = [runner_output(ids, sampled, kv_connector_output=self._run(r, output, batch)) for r in self.ranks]
        return self._aggregator.aggregate(results) if len(results) > 1 else results[0]

    def _advance(self, scheduled):
        request = self.scheduler.requests[scheduled.request_id]
        if scheduled.admitted:
            lora = request.lora_request.lora_name if request.lora_request else ""
            self._states[request.request_id] = SimpleNamespace(
                id=request.request_id,
                tokens=list(request.all_token_ids),
                prefill_length=request.num_tokens,
                salt=lora,
                tables=[[] for _ in self._groups],
            )
        state = self._states[request.request_id]
        for table, new in zip(state.tables, scheduled.blocks or (), strict=False):
            table += new
        state.start, state.stop = scheduled.start, scheduled.stop
        state.hashes = prefix_hashes(state.tokens[: state.stop], state.salt)
        self.computed_tokens[state.id] += state.stop - state.start
        return state

    def _run(self, rank, output, batch):
        """One worker's step, in the call order of this vLLM's model runner."""
        connector, metadata = rank.connector, pickle.loads(pickle.dumps(output.kv_connector_metadata))
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        if loads_first := IS_OLD_VLLM or output.has_sync_kv_loads:
            connector.start_load_kv(None)
        for copied in getattr(output, "kv_cache_block_copies", None) or ():
            for _, views in rank.caches.values():
                for view in views:
                    view[copied.dst_block_id] = view[copied.src_block_id]
        for layer in rank.layers if batch else ():
            self._run_layer(rank, layer, batch)
        if not IS_OLD_VLLM:
            connector.finish_forward()
        if not loads_first:
            connector.start_load_kv(None)
        if batch or not IS_OLD_VLLM:
            connector.wait_for_save()
        if IS_OLD_VLLM:
            result = KVConnectorOutput(*connector.get_finished(output.finished_req_ids))
        else:
            results = connector.get_transfer_results(output.finished_req_ids)
            result = KVConnectorOutput(results.finished_sending, results.finished_recving)
            result.failed_recving = results.failed_recving
        result.invalid_block_ids = connector.get_block_ids_with_load_errors()
        result.kv_connector_worker_meta = connector.build_connector_worker_meta()
        result.kv_connector_stats = connector.get_kv_connector_stats()
        result.kv_cache_events = connector.get_kv_connector_kv_cache_events()
        connector.clear_connector_metadata()
        return result

    def _run_layer(self, rank, layer, batch):
        names = {"named": [layer.name], "unnamed": [""], "repeated": [layer.name] * 2, "none": []}[self.hooks]
        (cache, views), group = rank.caches[layer.name], self._groups.index(_group_key(layer))
        block_size = self._group_block_size(group)
        shard = token_shard(self._tp, rank.tp_rank, self._pcp, rank.pcp_rank, self._dcp)
        for name in names:
            rank.connector.wait_for_layer_load(name)
        for state in batch if layer.is_checked else ():
            first_head, table = layer.first_head(rank.tp_rank, self._tp), state.tables[group]
            if layer.kind == "tail":
                run_tail(layer, views, first_head, block_size, table, state, str(self._model_seed))
                continue
            run_layer(
                layer,
                views,
                first_head,
                block_size,
                table,
                state.hashes,
                state.start,
                state.stop,
                str(self._model_seed),
                (*shard, self._interleave) if layer.kind in ("full", "mla") else (0, 1, 1),
            )
        for name in names:
            rank.connector.save_kv_layer(name, cache, None)
        if self.after_layer:
            self.after_layer(layer.name)

    def close(self):
        ranks, scheduler, self.ranks = self.ranks, self.scheduler, []
        if ranks and scheduler:
            scheduler.connector.shutdown()
        for rank in ranks:
            rank.connector.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def token_shard(tp, tp_rank, pcp, pcp_rank, dcp):
    """Which shard of the tokens a rank holds under context parallelism, and of how many."""
    if IS_OLD_VLLM:
        return pcp_rank * dcp + tp_rank % dcp, pcp * dcp
    if pcp == 1 or dcp == 1:
        return tp_rank % dcp, dcp
    return (pcp_rank if dcp == pcp else pcp_rank * tp + tp_rank), dcp


def drafting(vllm_config):
    vllm_config.speculative_config = SpeculativeConfig(
        model=model_path("gqa", seed=0),
        method="draft_model",
        num_speculative_tokens=2,
        target_model_config=vllm_config.model_config,
        target_parallel_config=vllm_config.parallel_config,
    )


def runner_output(ids, sampled, **fields):
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {each: index for index, each in enumerate(ids)}
    return ModelRunnerOutput(ids, sampled_token_ids=sampled, **fields)


def _group_key(layer):
    return layer.group or {"window": ("window", layer.window), "state": "state", "ring": "ring", "tail": "tail"}.get(
        layer.kind, "full"
    )


def _model_config(seed):
    if seed not in _model_configs:
        path = model_path("gqa", seed=seed)
        _model_configs[seed] = ModelConfig(
            path, dtype="bfloat16", max_model_len=MAX_MODEL_LEN, skip_tokenizer_init=True
        )
    return _model_configs[seed]


def run(*engines, until=None, seconds=60):
    """Step the engines in turn until `until()` holds, by default until all are idle."""
    until = until or (lambda: not any(engine.busy for engine in engines))
    deadline = time.monotonic() + seconds
    while not until():
        assert time.monotonic() < deadline, "the engines made no end"
        if not any([engine.step() for engine in engines]):
            time.sleep(0.001)


def expected_output(prompt, count=3, salt=""):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, salt))
    return tokens[len(prompt) :]
