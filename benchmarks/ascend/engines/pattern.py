"""Known bytes for every token, layer, head and channel, to show that a contender moves the right ones."""

import numpy as np
import torch

from benchmarks.ascend.cases import BLOCK_TOKENS
from benchmarks.ascend.engines.process import Failed


def _parts(caches, request, tokens, tp_rank):
    """Yields each tensor as [block, token, head, channel], where the request lies in it, and what belongs there."""
    positions = np.arange(tokens)
    where = torch.tensor(request.block_ids[0])[positions // BLOCK_TOKENS], torch.tensor(positions % BLOCK_TOKENS)
    for layer, (name, tensors) in enumerate(caches.items()):
        for index, tensor in enumerate(tensors):
            view = torch.ops.npu_emulator.as_host(tensor).view(torch.int16)
            view = view if view.shape[1] == BLOCK_TOKENS else view.transpose(1, 2)
            heads, channels = view.shape[2:]
            seeds = ((*request.prompt_token_ids[:4], layer, index, tp_rank * heads + head) for head in range(heads))
            values = [np.frombuffer(np.random.default_rng(seed).bytes(2 * tokens * channels), "i2") for seed in seeds]
            yield name, view, where, torch.from_numpy(np.stack([each.reshape(tokens, -1) for each in values], 1))


def write(caches, request, tp_rank):
    for _, view, where, values in _parts(caches, request, len(request.prompt_token_ids), tp_rank):
        view[where] = values


def check(caches, request):
    """D computes the last token itself."""
    for name, view, where, values in _parts(caches, request, len(request.prompt_token_ids) - 1, 0):
        if not torch.equal(view[where], values):
            raise Failed(f"wrong bytes arrived in {name}")
