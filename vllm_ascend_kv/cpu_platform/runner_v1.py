"""What vLLM 0.23's CPU model runner lacks for async scheduling and for seeds."""

from typing import Any

import torch
from vllm.v1.outputs import SamplerOutput
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

from vllm_ascend_kv.cpu_platform.kernels import Noise


class HostRunnerV1(CPUModelRunner):
    """vLLM 0.23's CPU model runner, with async scheduling and repeatable seeds. `compat` installs it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sampler = self.sampler.topk_topp_sampler
        # vLLM's CPU variant of top-k and top-p sampling ignores seeds unless every request has one.
        sampler.forward = sampler.forward_native

    def _get_or_create_async_output_copy_stream(self) -> "torch.cuda.Stream":
        return torch.cuda.Stream()  # vLLM's CPU worker has replaced this class with one that does nothing.

    def _sample(self, *args: Any, **kwargs: Any) -> SamplerOutput:
        batch = self.input_batch
        for row in batch.generators:
            seed = self.requests[batch.req_ids[row]].sampling_params.seed
            batch.generators[row] = Noise(seed, int(self.seq_lens[row]))
        return super()._sample(*args, **kwargs)
