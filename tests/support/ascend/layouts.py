"""The KV caches that vllm-ascend 0.23 and 0.35 register, with their shapes, strides and aliasing, in random bytes.

Each function takes a `Rank` and returns its layers.
"""

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, int8, uint8

from harness.rig.engine import IS_OLD_VLLM, MAX_MODEL_LEN, specs, token_shard
from harness.rig.fake_model import FakeLayer

N = 128  # Tokens in a kernel block.
HEADS = 4
ALIGNMENT = 2 << 20


@dataclass(frozen=True, kw_only=True)
class AscendMLAAttentionSpec(specs.MLAAttentionSpec):
    cache_sparse_sfa_c8: bool = False
    cache_sparse_sfa_hif8: bool = False
    indexer_cp_size: int = 1
    sfa_dcp_replicated_indexer_size: int = 1


class Share(NamedTuple):
    """A rank's part of one tensor: its heads begin at `first_head`, and it has one of `shards` turns at the tokens."""

    first_head: int = 0
    shard: int = 0
    shards: int = 1
    interleave: int = 1


@dataclass
class Entry:
    layer: FakeLayer
    spec: object
    cache: object  # What is registered.
    views: list = None  # The same bytes as [kernel blocks, rows, heads, ...], if the tensors are not that already.
    tokens_per_row: int = 1
    aliases: tuple = ()
    shares: list = None  # For each view. By default the rank has all tokens.
    first_head: int = 0
    module: object = None  # As in vLLM's `static_forward_context`.
    converted: object = lambda index, head, sent: sent  # What one head's bytes on P become on D.

    @property
    def tensors(self):
        return self.cache if isinstance(self.cache, tuple | list) else [self.cache]

    @property
    def logical_views(self):
        return self.views or self.tensors

    def share(self, index):
        return self.shares[index] if self.shares else Share(self.first_head)


@dataclass
class Rank:
    tp: int = 1
    index: int = 0
    seed: int = 0
    blocks: int = 12
    dcp: int = 1
    pcp: int = 1
    pcp_index: int = 0
    interleave: int = N
    allocations: list = field(default_factory=list)

    @property
    def heads(self):
        return HEADS // self.tp

    def token_share(self):
        return Share(0, *token_shard(self.tp, self.index, self.pcp, self.pcp_index, self.dcp), self.interleave)

    def raw(self, nbytes, replicated=False):
        """Ranks get the same bytes if they give the same true `replicated`, or else have the same TP rank."""
        memory = torch.empty(nbytes + ALIGNMENT, dtype=int8)
        memory = memory[-memory.data_ptr() % ALIGNMENT :][:nbytes]
        seed = hash((self.seed, len(self.allocations), -replicated if replicated else self.index))
        memory.view(torch.int64).random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
        self.allocations.append(memory)
        return memory

    def dense(self, inner, dtype=bfloat16, replicated=False, spare=0):
        blocks = self.blocks + spare
        return self.raw(blocks * prod(inner) * dtype.itemsize, replicated).view(dtype).view(blocks, *inner)

    def paged(self, *parts, replicated=False):
        return pages(self.raw(self.blocks * page_bytes(*parts), replicated), page_bytes(*parts), *parts)


def page_bytes(*parts):
    return sum(prod(inner) * dtype.itemsize for inner, dtype in parts)


def pages(raw, pitch, *parts):
    """Views of the parts, each a shape and a dtype, that follow each other in every page."""
    by_page, views, offset = raw.view(-1, pitch), [], 0
    for inner, dtype in parts:
        views.append(
            by_page[:, offset : (offset := offset + page_bytes((inner, dtype)))].view(dtype).unflatten(1, inner)
        )
    return tuple(views)


def attention(rank, cache, index=0, kind="full", block_size=N, heads=HEADS, group="", **fields):
    common = {
        "block_size": block_size,
        "num_kv_heads": max(1, heads // rank.tp),
        "head_size": 128,
        "dtype": cache[0].dtype,
    }
    if not IS_OLD_VLLM:
        spec = specs.AttentionSpec(**common)
    elif kind == "window":
        spec = specs.SlidingWindowSpec(**common, sliding_window=200)
    else:
        spec = specs.FullAttentionSpec(**common)
    layer = FakeLayer(f"model.layers.{index}.self_attn.attn", kind, heads, window=200, group=group)
    return Entry(layer, spec, cache, first_head=rank.index * heads // rank.tp, **fields)


def latent(cache, name="0.self_attn.attn", views=None, ratio=1, window=0, block_size=N, group="", **flags):
    sizes = {"compress_ratio": ratio} if IS_OLD_VLLM else {"tokens_per_state": ratio}
    kind = AscendMLAAttentionSpec
    if window and IS_OLD_VLLM:
        kind, flags = specs.SlidingWindowMLASpec, flags | {"sliding_window": window}
    spec = kind(
        block_size=block_size if IS_OLD_VLLM else block_size * ratio,
        num_kv_heads=1,
        head_size=cache[0].shape[-1],
        dtype=cache[0].dtype,
        **sizes,
        **flags,
    )
    layer = FakeLayer(f"model.layers.{name}", "window" if window else "mla", heads=1, window=window, group=group)
    return Entry(layer, spec, cache, views, ratio)


def whole(tensors):
    """For blocks without a token axis. Any order will do, as they move only whole."""
    return [tensor.view(uint8).flatten(1).unflatten(1, (N, 1, -1)) for tensor in tensors]


def gqa_23(rank, dtype=bfloat16, value_size=128, spare=0):
    return [attention(rank, tuple(rank.dense((N, rank.heads, size), dtype, spare=spare) for size in (128, value_size)))]


def gqa_35(rank, dtype=bfloat16, value_size=128):
    return [attention(rank, rank.paged(*(((N, rank.heads, size), dtype) for size in (128, value_size))))]


def hnd_35(rank):
    cache = rank.paged(*[((rank.heads, N, 128), bfloat16)] * 2)
    return [attention(rank, cache, views=[tensor.transpose(1, 2) for tensor in cache])]


def mla(rank, nope=bfloat16, nz=False):
    cache = rank.dense((N, 1, 512), nope, True), rank.dense((N, 1, 64), bfloat16, True)
    in_nz = [tensor.view(rank.blocks, 1, -1, N, 16).permute(0, 3, 1, 2, 4) for tensor in cache]
    return [latent(cache, views=in_nz if nz else None)]


def mla_page_35(rank, fused=False, kernel_blocks=1, padding=0):
    """A kernel block holds all latent rows and then all RoPE rows, or both in each row, and then padding."""
    parts = [((N // kernel_blocks, 1, size), bfloat16) for size in ((576,) if fused else (512, 64))]
    pitch = page_bytes(*parts) + padding
    cache = pages(rank.raw(rank.blocks * kernel_blocks * pitch, True), pitch, *parts)
    entry = latent(cache, views=cache[0].split((512, 64), -1) if fused else None)
    entry.cache = cache[0] if fused else cache
    return [entry]


def _sparse_main(rank, packed):
    return (rank.dense((N, 1, 656), int8, True),) if packed else mla(rank)[0].cache


def _indexer(rank, dtypes, strided=False):
    if not dtypes:
        return (rank.dense((N, 1, 128), bfloat16, True),)
    parts = ((N, 1, 128), dtypes[0]), ((N, 1, 1), dtypes[1])
    if strided:
        return rank.paged(*parts, replicated=True)
    halves = rank.raw(rank.blocks * page_bytes(*parts), True).tensor_split([rank.blocks * N * 128])
    return tuple(half.view(dtype).view(rank.blocks, *inner) for half, (inner, dtype) in zip(halves, parts, strict=True))


def sfa_23(rank, indexer=None, packed=False):
    """The second layer has no indexer."""
    caches = _sparse_main(rank, packed) + _indexer(rank, indexer), _sparse_main(rank, packed)
    return [latent(cache, f"{i}.self_attn.attn", cache_sparse_sfa_c8=packed) for i, cache in enumerate(caches)]


def sfa_35(rank, indexer=None, packed="", strided=False, **indexer_flags):
    return [
        latent(_sparse_main(rank, packed), **({f"cache_sparse_sfa_{packed}": True} if packed else {})),
        latent(_indexer(rank, indexer, strided), "0.self_attn.indexer.k_cache", **indexer_flags),
    ]


def compressed(rank, unified=False, a5=False, ratios=(4, 128)):
    """DeepSeek V4. Layers of different groups share pages. With `unified` there is one allocation for all."""
    rank.blocks, (small, large) = 48, (16896, 131072) if a5 else (16640, 131072)
    sizes = [rank.blocks * small, rank.blocks * large]
    raws = rank.raw(sum(sizes), True).split(sizes) if unified else [rank.raw(size, True) for size in sizes]
    key, scale = (float8_e4m3fn, float32) if a5 else (int8, float16)
    indexer = pages(raws[0], small, ((N, 1, 128), key), ((N, 1, 1), scale))
    if a5:
        indexer += pages(raws[0], small, ((N, 1, 132), key))
    rows = pages(raws[1], large, ((N, 1, 512), bfloat16))
    entries = [
        latent(rows, "0.attn", ratio=ratios[0], group="c4"),
        latent(indexer, "0.attn.indexer.k_cache", whole(indexer) if a5 else None, ratio=ratios[0], group="c4"),
        latent(rows, "1.attn", ratio=ratios[1], group="c128"),
        latent(rows, "0.attn.swa_cache", window=128),
        latent(pages(raws[1], large, ((8, 1, 2048), float32)), "0.attn.state_cache", window=8, block_size=8),
    ]
    for entry in entries:
        entry.cache = entry.cache if unified else list(entry.cache)
    return entries


def sliding(rank, shared):
    first, second = gqa_23(rank)[0].cache, gqa_23(rank)[0].cache
    return [attention(rank, first), attention(rank, first if shared else second, 1, "window")]


def gdn(rank, paged):
    """Qwen3-Next: state and attention share an allocation, and a block is four kernel blocks."""
    heads, blocks = 2 // rank.tp, rank.blocks
    conv, ssm, kv = ((3, 2048 * heads), bfloat16), ((8 * heads, 128, 128), bfloat16), ((N, heads, 256), bfloat16)
    page = page_bytes(conv, ssm, ssm)
    raw = rank.raw(blocks * page)
    if paged:
        state, cache = pages(raw, page, conv, ssm), pages(raw, page // 4, kv, kv)
    else:
        convs, keys, values = raw.view(bfloat16).split([blocks * prod(part[0]) for part in (conv, ssm, ssm)])
        state = [convs.view(blocks, *conv[0]), keys.view(blocks, *ssm[0])]
        cache = keys.view(-1, *kv[0]), values.view(-1, *kv[0])
    spec = specs.MambaSpec(block_size=MAX_MODEL_LEN, shapes=(conv[0], ssm[0]), dtypes=(bfloat16, bfloat16))
    views = [tensor.flatten(1)[:, None, None] for tensor in state]
    return [
        attention(rank, cache, 1, block_size=4 * N, heads=2),
        Entry(FakeLayer("model.layers.0.linear_attn", "state"), spec, state, views, first_head=rank.index),
    ]


def qfa_35(rank):
    keys = (rank.heads, 4, N, 32), int8
    cache = rank.paged(keys, ((rank.heads, N, 1), float32), keys)
    return [attention(rank, cache, views=whole(cache))]


def mxfp_35(rank):
    values = (rank.heads, 4, N, 32), float8_e4m3fn
    scales = ((rank.heads, N // 16, 2, 16, 2), uint8), ((rank.heads, 8, N // 64, 16, 2), uint8)
    k, k_scale, v, v_scale = rank.paged(values, scales[0], values, scales[1])
    return [attention(rank, (k, v, k_scale, v_scale), views=whole((k, v, k_scale, v_scale)))]


def fractal_310p(rank):
    return [attention(rank, tuple(rank.dense((rank.heads * 8, N, 16), float16) for _ in "kv"))]


def with_draft(rank, build):
    return [*build(rank), attention(rank, build(rank, float16)[0].cache, 61)]


def with_sharing(rank, build):
    (entry,) = build(rank)
    entry.aliases = ("model.layers.1.self_attn.attn",)
    return [entry]
