"""As `layouts.py`, for caches that P and D cut or encode differently: states, rings, token shards and int8."""

from types import SimpleNamespace

import torch
from torch import bfloat16, float16, float32, int8, uint8

from harness.rig.engine import IS_OLD_VLLM, MAX_MODEL_LEN, specs
from harness.rig.fake_model import FakeLayer
from tests.support.ascend.layouts import HEADS, Entry, N, Share, attention, gqa_23, latent

HISTORY = 3  # Rows of a convolution state, before those for drafts.
# An indexer's key and its scales for one token.
C8_INDEXER, MXFP4_INDEXER = (((128,), int8), ((1,), float16)), (((64,), uint8), ((2, 2), uint8))


class GatedDeltaNetAttention(SimpleNamespace):
    """Stands in for vLLM's module of that name."""


class CircularBufferSpec(specs.AttentionSpec):
    """Stands in for vllm-ascend's spec of that name."""


class MambaMixer2(SimpleNamespace):
    """Stands in for vLLM's module of that name."""


class KimiDeltaAttention(GatedDeltaNetAttention):
    """Stands in for the KDA modules of Kimi K3 and GLM5-next, which have another name for their convolution's size."""

    def __init__(self, conv_kernel_size, **attributes):
        super().__init__(conv_size=conv_kernel_size, **attributes)


def recurrent(rank, groups=0, drafts=0, channels_first=False, over_pcp=False, module=None, records=False):
    """GDN, or with `groups` Mamba2, beside attention.

    `over_pcp` splits the heads over PCP's ranks too. `records` adds the third tensor of RecoverSSM.
    """
    index, size = (rank.index * rank.pcp + rank.pcp_index, rank.tp * rank.pcp) if over_pcp else (rank.index, rank.tp)
    # Each projection's channels over all ranks, and whether every rank has them all.
    projections = [(128, False), (16 * groups, groups == 1), (16 * groups, groups == 1)]
    if not groups:
        projections = [(64, False), (64, False), (128, False)]
    widths = [total if is_whole else total // size for total, is_whole in projections]
    rows, state_shape = HISTORY + drafts, (8 // size, 16, 16)
    shape = (sum(widths), rows) if channels_first else (rows, sum(widths))
    kinds = [(shape, bfloat16), (state_shape, float32), *[((8 // size, drafts + 1, 33), float32)] * records]
    convolution, state, *_ = tensors = [*rank.paged(*kinds, replicated=index + 1)]
    parts = (convolution if channels_first else convolution.transpose(1, 2)).split(widths, 1)
    for part, (_, is_whole) in zip(parts, projections, strict=True):
        if is_whole:
            part.copy_(torch.randn(part.shape, generator=torch.Generator().manual_seed(int(rank.seed))))
    views = [part[:, None, :, :HISTORY, None] for part in parts] + [state[:, None]]
    firsts = [0 if is_whole else index * width for width, (_, is_whole) in zip(widths, projections, strict=True)]
    shares = [Share(first) for first in (*firsts, index * state_shape[0])]
    shapes, dtypes = zip(*kinds, strict=True)
    spec = specs.MambaSpec(block_size=MAX_MODEL_LEN, shapes=shapes, dtypes=dtypes)
    module = module or (MambaMixer2 if groups else GatedDeltaNetAttention)
    module = module(tp_size=size, conv_kernel_size=HISTORY + 1, norm=SimpleNamespace(n_groups=groups))
    layer = FakeLayer("model.layers.1.mixer", "state")
    return [*gqa_23(rank), Entry(layer, spec, tensors, views, shares=shares, module=module)]


def ring(rank, capacity=32):
    """A compressed cache and the ring of the tokens that make its open row, in a model that has several KV heads."""
    rank.blocks = 24
    cache = rank.dense((capacity, 1, 256), float32, True)
    spec = CircularBufferSpec(block_size=capacity, num_kv_heads=1, head_size=256, dtype=float32)
    entry = Entry(
        FakeLayer("model.layers.0.attn.ring", "ring", heads=1), spec, [cache], [cache.flatten(1)[:, None, None]]
    )
    return [*gqa_23(rank), latent([rank.dense((N, 1, 512), bfloat16, True)], "1.attn", ratio=2, group="c2"), entry]


def sharded_mla(rank, nz=False):
    share = rank.token_share()
    cache = tuple(rank.dense((N, 1, size), bfloat16, share.shard + 1) for size in (512, 64))
    in_nz = [tensor.view(rank.blocks, 1, -1, N, 16).permute(0, 3, 1, 2, 4) for tensor in cache]
    entry = latent(cache, views=in_nz if nz else None)
    entry.shares = [share] * 2
    return [entry]


def sharded_gqa(rank):
    """With two heads, so that from TP 4 on DCP can split what ranks would share."""
    share = rank.token_share()._replace(first_head=rank.index * 2 // rank.tp)
    heads = max(1, 2 // rank.tp)
    cache = tuple(rank.dense((N, heads, 128), bfloat16, 1 + share.shard * 2 + share.first_head) for _ in "kv")
    return [attention(rank, cache, heads=2, shares=[share] * 2)]


def sharded_sfa(rank, parts=(((128,), bfloat16),)):
    """Every rank has the whole indexer, except under 0.23's PCP. In 0.23 it is a further tensor of the same layer."""
    (main,) = sharded_mla(rank)
    is_whole = not (IS_OLD_VLLM and rank.pcp > 1)
    copies, share = (main.shares[0].shards, Share()) if is_whole else (1, main.shares[0])
    indexer = tuple(rank.dense((copies, N, 1, *row), dtype, share.shard + 1).flatten(0, 1) for row, dtype in parts)
    if IS_OLD_VLLM:
        entry = latent(main.cache + indexer, sfa_dcp_replicated_indexer_size=copies)
        entry.shares = main.shares + [share] * len(indexer)
        return [entry]
    return [main, latent(indexer, "0.self_attn.indexer.k_cache", sfa_dcp_replicated_indexer_size=copies)]


def indexer_split_by_tp(rank):
    """MiniMax M3: GQA, and an indexer whose pages take turns among the TP ranks."""
    rank.blocks = 24
    cache = (rank.dense((N, 1, 128), bfloat16),)
    entry = latent(cache, "0.indexer", block_size=N * rank.tp, group="indexer", indexer_cp_size=rank.tp)
    entry.shares = [Share(0, rank.index, rank.tp, N)]
    return [*gqa_23(rank), entry]


def with_values(rank, build):
    """Random bytes would be mostly huge or tiny numbers, which all quantise alike."""
    entries = build(rank)
    for entry in entries:
        for tensor in entry.tensors:
            generator = torch.Generator().manual_seed(int(tensor.view(torch.int16)[0, 0, 0, 0]) & 0xFFFF)
            tensor.copy_(torch.randn(tensor.shape, generator=generator))
    return entries


def _nz(tensor, tile):
    """[blocks, tokens, heads, dim / tile, tile] of bytes that lie as [blocks, heads, dim / tile, tokens, tile]."""
    blocks, heads = len(tensor), tensor.shape[2]
    return tensor.view(blocks, heads, -1, N, tile).permute(0, 3, 1, 2, 4)


def c8_gqa(rank, paged=False):
    """The scales are those of all ranks, and V has a single offset. Some values saturate."""
    generator = torch.Generator().manual_seed(0)
    scales = (0.01 + 0.03 * torch.rand(2, HEADS, 128, generator=generator)).bfloat16()
    offsets = torch.randn(HEADS, 128, generator=generator).bfloat16(), torch.tensor([2.0], dtype=bfloat16)
    module = SimpleNamespace(
        k_cache_scale=scales[0].flatten(),
        v_cache_scale=scales[1].flatten(),
        k_cache_offset=offsets[0].flatten(),
        v_cache_offset=offsets[1],
    )

    def converted(index, head, sent):
        values = sent.view(bfloat16) * (1.0 / scales[index, head]) + offsets[index].expand(HEADS, 128)[head]
        return torch.clamp(torch.round(values), -128, 127).to(int8).view(torch.uint8)

    shape = (N, rank.heads, 128)
    cache = rank.paged((shape, int8), (shape, int8)) if paged else tuple(rank.dense(shape, int8) for _ in "kv")
    return [attention(rank, cache, views=[_nz(tensor, 32) for tensor in cache], module=module, converted=converted)]


def fa_quant(rank):
    factor, offset = torch.tensor([41.3], dtype=bfloat16), torch.tensor([-3.0], dtype=bfloat16)

    def converted(index, head, sent):
        values = sent.view(bfloat16).float() * factor.item() + offset.item()
        return sent if index else torch.clamp(torch.round(values), -128, 127).to(int8).view(torch.uint8)

    share = rank.token_share()
    cache = rank.dense((N, 1, 512), int8), rank.dense((N, 1, 64), bfloat16)
    entry = latent(cache, views=[_nz(cache[0], 32), _nz(cache[1], 16)])
    entry.module = SimpleNamespace(fak_descale_reciprocal=factor, fak_offset=offset)
    entry.converted, entry.shares = converted, [share] * 2
    return [entry]
