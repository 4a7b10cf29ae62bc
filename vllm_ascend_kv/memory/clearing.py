"""Zeroes a draft's KV before a load, since P may have no such draft or may lack some of its blocks.

What the blocks held before could be NaN, and NaN in a draft's probabilities would reach vLLM's rejection sampler.
"""

from collections.abc import Mapping, Sequence

import torch

from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.layout import Layout


class DraftClearer:
    """Zeroes blocks in the draft's layers of one worker. Any thread that has entered the device may call it."""

    def __init__(self, layout: Layout, device: Device, by_layer: Mapping[str, Sequence[torch.Tensor]]) -> None:
        self._device = device
        # Each tensor with its group, and with the number of kernel blocks in one block.
        self._tensors = [
            (tensor.view(torch.uint8), layer.group, layout.groups[layer.group].kernel_blocks(view))
            for layer in layout.layers
            if layer.is_draft
            for view in layer.views
            for tensor in by_layer[layer.name]
            if tensor.data_ptr() == view.address
        ]
        self.groups = {group for _, group, _ in self._tensors}

    def clear(self, blocks: Mapping[int, list[int]]) -> None:
        """Takes the blocks of each of `groups`, and returns when they are zero."""
        with torch.inference_mode(), self._device.side_stream():
            indices = {}
            for tensor, group, parts in self._tensors:
                if (group, parts) not in indices:
                    rows = [block * parts + part for block in blocks[group] for part in range(parts)]
                    indices[group, parts] = torch.tensor(rows, dtype=torch.int64).to(tensor.device)
                tensor.index_fill_(0, indices[group, parts], 0)
