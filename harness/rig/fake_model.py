"""A model that writes a known value for each token, layer and head, and checks every value that it would attend to."""

import zlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch


class WrongKV(AssertionError):
    """The fake model read a value from the cache that it would not have written there."""


@dataclass(frozen=True)
class FakeLayer:
    """The kind and shape of one layer's cache in the fake model."""

    name: str
    kind: str = "full"  # or "window", "mla", "state", "ring" or "tail"
    heads: int = 4  # Over all ranks.
    head_size: int = 32
    window: int = 32
    group: str = ""  # Layers with the same name here share a block table. By default their kind decides.
    manager: object = None  # vLLM 0.35's configuration of the group's manager, if not the usual one for the kind.
    is_checked: bool = True  # If not, the model neither writes nor checks it.

    def local_heads(self, tp_size):
        return 1 if self.kind == "mla" else max(1, self.heads // tp_size)

    def first_head(self, tp_rank, tp_size):
        return 0 if self.kind == "mla" else tp_rank * self.heads // tp_size


def layers_of(*kinds, **settings):
    return tuple(FakeLayer(f"model.layers.{i}.self_attn.attn", kind, **settings) for i, kind in enumerate(kinds))


def allocator(layout="paged", kernel_block_size=None, dtype=torch.bfloat16, device="cpu"):
    """Returns a function from layers to {name: (what vLLM registers, its tensors as [blocks, tokens, heads, ...])}.

    A state's tensors have one token for each block.
    """

    def allocate_layer(layer, heads, num_blocks, block_size):
        tokens = kernel_block_size or block_size
        blocks, width = num_blocks * block_size // tokens, layer.head_size

        def new(*shape):
            return torch.full(shape, 7, dtype=dtype, device=device)

        if layer.kind == "state":
            cache = [new(num_blocks, heads, 3, width), new(num_blocks, heads, width, 4)]
            return cache, [tensor[:, None] for tensor in cache]
        if layer.kind == "mla":
            cache = new(blocks, tokens, 1, 2 * width), new(blocks, tokens, 1, width // 2)
            if layout == "nz":
                return cache, [tensor.view(blocks, 1, -1, tokens, 16).permute(0, 3, 1, 2, 4) for tensor in cache]
        elif layout == "split":
            cache = new(blocks, tokens, heads, width), new(blocks, tokens, heads, width)
        elif layout == "fused":
            fused = new(blocks, tokens, heads, 2 * width)
            return fused.transpose(1, 2), [fused]
        elif layout == "hnd":
            cache = new(blocks, 2, heads, tokens, width).unbind(1)
            return cache, [tensor.transpose(1, 2) for tensor in cache]
        else:
            cache = new(blocks, 2, tokens, heads, width).unbind(1)
        return cache, list(cache)

    def allocate(layers, tp_size, num_blocks, block_size):
        return {each.name: allocate_layer(each, each.local_heads(tp_size), num_blocks, block_size) for each in layers}

    return allocate


def prefix_hashes(tokens, salt=""):
    """Entry i depends on the salt and on every token up to i."""
    hashes, value = [], zlib.crc32(salt.encode())
    for token in tokens:
        value = zlib.crc32(int(token).to_bytes(8, "little"), value)
        hashes.append(value)
    return np.array(hashes, np.uint64)


def next_token(tokens, salt=""):
    return 100 + zlib.crc32(np.array(tokens, "<i8").tobytes(), zlib.crc32(salt.encode())) % 1000


def run_layer(layer, views, first_head, block_size, table, hashes, start, stop, salt="", turns=(0, 1, 1)):
    """Check the tokens before `start` that the layer depends on, and write those from `start` to `stop`.

    `turns` is this rank's shard of the tokens, the number of shards, and the tokens of one turn.
    """
    shard, shards, interleave = turns
    if layer.kind == "state":
        reads, writes = range(max(0, start - 1), start), range(stop - 1, stop)
    else:
        reads, writes = (
            range(max(0, start - layer.window + 1) if layer.kind == "window" else 0, start),
            range(start, stop),
        )
    for index, view in enumerate(views):
        seed = zlib.crc32(f"{salt}{layer.name}{index}".encode())
        for positions in (reads, writes):
            tokens, per_block = np.array(positions, np.int64), 1 if layer.kind == "state" else block_size
            if not len(tokens := tokens[tokens // interleave % shards == shard]):
                continue
            within = tokens % per_block // (interleave * shards) * interleave + tokens % per_block % interleave
            slots = torch.from_numpy(np.array(table)[tokens // block_size] * (per_block // shards) + within)
            where, raw = (slots // view.shape[1], slots % view.shape[1]), view.view(torch.uint8)
            values = _values(hashes[tokens], seed, first_head, raw.shape[2:]).to(raw.device)
            if positions is writes:
                raw[where] = values
            elif not torch.equal(raw[where], values):
                wrong = tokens[(raw[where] != values).flatten(1).any(1).cpu().numpy()]
                raise WrongKV(f"tensor {index} of {layer.name} is wrong at tokens {wrong.tolist()}")


def run_tail(layer, views, first_head, block_size, table, state, salt):
    """A window that is written wherever it has blocks, and read only from the prompt's last token on, as DFlash's."""
    write = partial(
        run_layer, replace(layer, kind="window", window=1), views, first_head, block_size, table, state.hashes
    )
    for block in range(state.start // block_size, -(-state.stop // block_size)):
        if table[block]:
            write(max(state.start, block * block_size), min(state.stop, (block + 1) * block_size), salt)
    if state.stop >= state.prefill_length:
        window = replace(layer, kind="window")
        run_layer(window, views, first_head, block_size, table, state.hashes, state.stop, state.stop, salt)


def _values(hashes, seed, first_head, shape):
    per_head = int(np.prod(shape[1:]))
    channels = np.arange(first_head * per_head, (first_head + shape[0]) * per_head, dtype=np.uint64)
    mixed = ((hashes[:, None] ^ np.uint64(seed)) << np.uint64(24)) + channels
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    return torch.from_numpy((mixed >> np.uint64(56)).astype(np.uint8)).view(len(hashes), *shape)
