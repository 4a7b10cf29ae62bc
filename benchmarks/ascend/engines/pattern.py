"""Known values for every token, layer, head and channel, to show that a contender moves the right bytes."""

from typing import NamedTuple

import numpy as np
import torch

from benchmarks.ascend.cases import BLOCK_TOKENS
from benchmarks.ascend.engines.process import Failed

C8_SCALE = 1 / 32


class Place(NamedTuple):
    """A rank's part of one layer's cache."""

    tensors: list
    group: int = 0
    block_size: int = BLOCK_TOKENS
    is_state: bool = False
    shard: int = 0  # Of the heads.
    token_shard: int = 0
    token_shards: int = 1


def _values(request, *seed, shape):
    """Longer shapes begin with the same values."""
    generator = np.random.default_rng((*request.prompt_token_ids[:4], *seed))
    return torch.from_numpy(generator.standard_normal(shape, np.float32))


def _attention(place, tensor, request, tokens, seed):
    """Returns the tensor as [kernel block, token, head, ...], where the request lies in it, and what belongs there."""
    table, turn = torch.tensor(request.block_ids[place.group]), torch.arange(tokens) // place.block_size
    positions = torch.arange(tokens)[turn % place.token_shards == place.token_shard]
    slots = (
        table[positions // (place.block_size * place.token_shards)] * place.block_size + positions % place.block_size
    )
    view = tensor if tensor.shape[1] == BLOCK_TOKENS else tensor.transpose(1, 2)
    heads, channels = view.shape[2:]
    by_head = [_values(request, *seed, place.shard * heads + head, shape=(tokens, channels)) for head in range(heads)]
    values = torch.stack(by_head, 1)[positions].bfloat16()
    if tensor.dtype == torch.int8:  # C8, in Ascend's NZ order.
        view = tensor.view(len(tensor), heads, -1, BLOCK_TOKENS, 32).permute(0, 3, 1, 2, 4)
        values = (values / C8_SCALE).round().clamp(-128, 127).unflatten(2, (-1, 32))
    return view, (slots // BLOCK_TOKENS, slots % BLOCK_TOKENS), values


def _state(place, tensor, request, tokens, seed):
    """GDN's recurrent state is cut by head. Its convolution state is Q, K and V, each cut by channel."""
    count = len(place.tensors[1][0]) * place.tensors[1].shape[2]
    sizes, view = [tensor.shape[1]], tensor
    if tensor.dim() == 3:
        sizes, view = [(tensor.shape[2] - count) // 2] * 2 + [count], tensor.transpose(1, 2)
    parts = (
        _values(request, *seed, part, shape=((place.shard + 1) * size, *view.shape[2:]))[-size:]
        for part, size in enumerate(sizes)
    )
    return view, request.block_ids[place.group][(tokens - 1) // place.block_size], torch.cat(list(parts))


def _parts(places, request, tokens):
    for layer, (name, place) in enumerate(places.items()):
        for index, tensor in enumerate(map(torch.ops.npu_emulator.as_host, place.tensors)):
            view, where, values = (_state if place.is_state else _attention)(
                place, tensor, request, tokens, (layer, index)
            )
            yield name, view, where, values.to(view.dtype)


def write(places, request):
    for _, view, where, values in _parts(places, request, len(request.prompt_token_ids)):
        view[where] = values


def check(places, request):
    """D computes the last token itself."""
    for name, view, where, values in _parts(places, request, len(request.prompt_token_ids) - 1):
        if not torch.equal(view[where], values):
            raise Failed(f"wrong bytes arrived in {name}")
