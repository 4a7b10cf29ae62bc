"""As `layouts.py`, for caches that vllm-ascend 0.35 has only on an A5. The emulated NPU is an A2, and runs none."""

from dataclasses import replace

from torch import bfloat16, float8_e4m3fn, float32, uint8

from harness.rig.engine import specs
from harness.rig.fake_model import FakeLayer
from tests.support.ascend.converted_layouts import recurrent
from tests.support.ascend.layouts import Entry, N, attention, latent, pages, whole


def qwen4_mx(rank, fp4=False, hnd=False):
    """A block is two kernel blocks. V's scales have two rows in each, whatever its tokens, and lie apart from V."""

    def shape(rows, width):
        return (rank.heads, rows, width) if hnd else (rows, rank.heads, width)

    def kernel_blocks(inner, dtype, replicated=False):
        return rank.dense((2, *inner), dtype, replicated).flatten(0, 1)

    payload = (shape(N, 128), uint8) if fp4 else (shape(N, 256), float8_e4m3fn)
    pitch = 2 * N * rank.heads * (128 if fp4 else 256)
    cache = pages(rank.raw(2 * rank.blocks * pitch), pitch, payload, payload)
    cache += kernel_blocks(shape(N, 8), uint8), kernel_blocks(shape(2, 512), uint8)
    keys, scales = (((64,), uint8), ((2, 2), uint8)) if fp4 else (((128,), float8_e4m3fn), ((1,), float32))
    indexer = tuple(kernel_blocks((N // 4, 1, *row), dtype, True) for row, dtype in (keys, scales))
    return [
        attention(rank, cache, block_size=2 * N, views=whole(cache)),
        latent(indexer, "0.self_attn.indexer.k_cache", ratio=4, block_size=N // 2),
        recurrent(rank)[-1],
    ]


def deepseek_v41(rank):
    """Under DCP the ranks take turns at whole pages of the compressed caches, and each has all of a window."""
    rank.blocks, share = 24, rank.token_share()
    in_rows = share._replace(interleave=share.interleave // 2)
    entries = []
    for name, widths in (("0.attn", [288]), ("0.attn.indexer.k_cache", [64, 4])):
        cache = tuple(rank.dense((N // 2, 1, width), uint8, share.shard + 1) for width in widths)
        entries.append(replace(latent(cache, name, ratio=2, block_size=N // 2), shares=[in_rows] * len(cache)))
    return [*entries, latent((rank.dense((N, 1, 528), uint8, True),), "0.attn.swa_cache", window=128)]


def step5(rank):
    """One summary for eight tokens shares the KV's block ids. The ring lies over another group's pages."""
    rank.blocks, row = 24, ((N, rank.heads, 192), bfloat16)
    raw = rank.raw(rank.blocks * (page := 2 * N * rank.heads * 192 * 2))
    main = attention(rank, pages(raw, page, row, row))
    summaries = rank.dense((1, N // 8, 256), uint8)
    (ring,) = pages(raw, page, ((1, N, page // N // 2), bfloat16))

    def beside(name, kind, cache, views, **sizes):
        spec = specs.AttentionSpec(
            block_size=N, num_kv_heads=1, head_size=cache.shape[-1], head_size_v=0, dtype=cache.dtype, **sizes
        )
        layer = FakeLayer(f"{main.layer.name}.{name}", kind)
        return Entry(layer, spec, cache, [views], sizes.get("tokens_per_state", 1), first_head=rank.index)

    return [
        main,
        beside("sparse_summary_cache", "full", summaries, summaries.transpose(1, 2), tokens_per_state=8),
        beside("csa_tail_ring", "ring", ring, ring.flatten(1)[:, None, None]),
        attention(rank, pages(raw, page, row, row), 1, "window"),
    ]


def hy4_flash(rank):
    """A row packs a token's fp8 latent, its indexer key and its share of a pooled key. Both groups have one pool."""
    rank.blocks = 24
    cache = rank.dense((1, N, 1000), uint8, True)
    full = latent((cache,), views=[cache.transpose(1, 2)])
    return [full, replace(full, layer=replace(full.layer, name="model.layers.1.attn", kind="window", window=200))]
