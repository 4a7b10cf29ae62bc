"""For --worker-extension-cls: shows what an engine's steps read from the cache, and what its draft computes."""

from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from harness.serving.engines import post

FLAGS = ("--worker-extension-cls", f"{__name__}.StepProbe")
ENV = {"VLLM_SERVER_DEV_MODE": "1"}  # For /collective_rpc.


def ask(engine, method, *args):
    """The first worker's answer. The engine must have been started with FLAGS and ENV."""
    reply = post(f"{engine.url}/collective_rpc", {"method": method, "args": [*map(str, args)]})
    return reply and reply["results"][0]


class StepProbe:
    """vLLM mixes this into its worker class."""

    def _tensors_of(self, layer):
        tensors = tree_leaves(self.vllm_config.compilation_config.static_forward_context[layer].kv_cache)
        return [tensor for tensor in tensors if tensor.numel()]

    def cache_tensors(self):
        """For each, its group, its layer and its index there."""
        return [
            [group, layer, index]
            for group, members in enumerate(self.model_runner.kv_cache_config.kv_cache_groups)
            for layer in members.layer_names
            for index in range(len(self._tensors_of(layer)))
        ]

    def erase_for_next_request(self, group, layer, index):
        """Just before that request's first step, as if a load had left this tensor out."""

        def execute_model(step, *args, execute=self.execute_model):
            if step.scheduled_new_reqs:
                patched.stop()
                tensor = self._tensors_of(layer)[int(index)]
                kernel_blocks = len(tensor) // self.model_runner.kv_cache_config.num_blocks
                with torch.inference_mode():
                    for block in filter(None, step.scheduled_new_reqs[0].block_ids[int(group)]):
                        tensor[block * kernel_blocks : (block + 1) * kernel_blocks].zero_()
            return execute(step, *args)

        (patched := patch.object(self, "execute_model", execute_model)).start()

    def note_draft_outputs(self):
        """From now on."""
        self._outputs = []
        drafter = getattr(self.model_runner, "speculator", None) or self.model_runner.drafter  # Runner V2, or V1.
        drafter.model.register_forward_hook(lambda *call: self._outputs.append(call[-1].tolist()))

    def take_draft_outputs(self):
        outputs, self._outputs = self._outputs, []
        return outputs
