"""One engine: vLLM's core and scheduler in this process, and its ranks in processes of their own."""

import random
import time
from concurrent.futures import Future
from functools import partial

from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.request import Request, RequestStatus

from benchmarks.ascend.cases import AT_ONCE, BLOCK_TOKENS, TOKENS
from benchmarks.ascend.engines.process import Remote
from benchmarks.ascend.engines.rank import Rank

IDLE_STEP_SECONDS = 0.001  # vLLM's pause after a step that computed nothing.


class _Ranks(Executor):
    """vLLM's own executor would spin on the cores that the ranks need."""

    lingers = False

    def __init__(self, config, make_rank, rendezvous, board):
        self._ranks = [
            Remote(lambda _, rank=rank: make_rank(config, rank, rendezvous, board))
            for rank in range(config.parallel_config.world_size)
        ]
        super().__init__(config)

    def _init_executor(self):
        current_platform.update_block_size_for_backend(self.vllm_config)

    def each(self, method, *args, **kwargs):
        for rank in self._ranks:
            rank.send(method, *args, **kwargs)
        return [rank.receive() for rank in self._ranks]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        return self.each("call", method, *args, **kwargs or {})

    def execute_model(self, scheduler_output, non_block=False):
        future = Future()
        future.set_result(self.kv_output_aggregator.aggregate(self.each("step", scheduler_output, self.lingers)))
        return future

    def determine_available_memory(self):
        return [64 << 30] * len(self._ranks)

    def compile_or_warm_up_model(self):
        return []

    def check_health(self):
        pass

    def shutdown(self):
        """The ranks die with this process."""


class Engine:
    """Lives in a `Remote`."""

    RANK = Rank
    _block_hasher = None  # Only a store reads vLLM's block hashes.

    def __init__(self, model, case, ranks, kv_config, rendezvous, board, send):
        is_prefill = kv_config["kv_role"] == "kv_producer"
        config = EngineArgs(
            model=model,
            load_format="dummy",
            skip_tokenizer_init=True,
            enforce_eager=True,
            tensor_parallel_size=ranks,
            block_size=BLOCK_TOKENS,
            num_gpu_blocks_override=case.blocks,
            decode_context_parallel_size=case.prefill_dcp if is_prefill else 1,
            max_model_len=TOKENS + BLOCK_TOKENS,
            max_num_seqs=AT_ONCE,
            max_num_batched_tokens=AT_ONCE * TOKENS,
            enable_prefix_caching=False,
            async_scheduling=False,
            additional_config={"enable_cpu_binding": False},  # It needs npu-smi.
            kv_transfer_config=KVTransferConfig(**kv_config),
        ).create_engine_config()
        self._core = EngineCore(config, partial(_Ranks, make_rank=self.RANK, rendezvous=rendezvous, board=board), False)
        self._ranks, self._send = self._core.model_executor, send
        self._random = random.Random(kv_config["kv_role"])

    def begin(self, load, names):
        """Make the prompts, and put the free blocks in order or out of it."""
        self._prompts = {name: random.Random(name).choices(range(512), k=load.tokens) for name in names}
        pool = self._core.scheduler.kv_cache_manager.block_pool
        blocks = sorted(pool.free_block_queue.popleft_n(pool.get_num_free_blocks()), key=lambda block: block.block_id)
        if load.fragmented:
            self._random.shuffle(blocks)
        pool.free_block_queue.append_n(blocks)
        self._ranks.each("begin", load)

    def serve(self, params):
        """Takes each request's `kv_transfer_params`. Sends None once all are loading, if they load, and then theirs."""
        requests = [self._add(name, each) for name, each in zip(self._prompts, params, strict=True)]
        scheduler, returned, announced = self._core.scheduler, {}, False
        while scheduler.has_requests():
            unfinished = [request.status for request in requests if not request.is_finished()]
            loading = set(unfinished) == {RequestStatus.WAITING_FOR_REMOTE_KVS}
            self._ranks.lingers = loading and not scheduler.finished_recving_kv_req_ids
            if loading and not announced:
                announced = True
                self._send(None)
            outputs, computed = self._core.step()
            if finished := [each for client in outputs.values() for each in client.outputs if each.finished]:
                returned |= {each.request_id: each.kv_transfer_params for each in finished}
                if len(returned) == len(requests):
                    self._send([returned[request.request_id] for request in requests])
            if not computed and not self._ranks.lingers:
                time.sleep(IDLE_STEP_SECONDS)

    def usage(self):
        return self._ranks.each("usage")

    def _add(self, name, params):
        sampling = SamplingParams(max_tokens=1, ignore_eos=True, extra_args={"kv_transfer_params": params})
        # vLLM ends each id with eight characters of its own, which connectors cut off.
        request_id = f"{name}-{self._random.getrandbits(32):08x}"
        request = Request(request_id, self._prompts[name], sampling, None, block_hasher=self._block_hasher)
        self._added_at = time.monotonic()
        self._core.add_request(request)
        return request
