"""Layouts, routes, plans and the copier together equal plain PyTorch indexing."""

import itertools
import random
from dataclasses import dataclass
from itertools import pairwise
from math import gcd

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.describing import LayerSpec, describe, regions_of
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.layout import NULL_BLOCK, CacheGroup, TokenShard, Unsupported
from vllm_ascend_kv.memory.plan import Region
from vllm_ascend_kv.memory.planner import Planner
from vllm_ascend_kv.memory.routes import find_routes

ORDERS = ("token-major", "head-major", "paged", "paged head-major", "padded", "interleaved")


@dataclass(frozen=True)
class Shape:
    """How one side lays out and shards its cache."""

    order: str = "paged"
    tp: int = 1
    kernel_tokens: int = 4
    kernel_blocks: int = 1  # In one block.

    @property
    def block_size(self):
        return self.kernel_tokens * self.kernel_blocks


class Rank:
    """One worker's layer, in random bytes. The views are K and V as [kernel blocks, tokens, heads, ...]."""

    def __init__(self, shape, rank, all_heads=2, dims=(16, 16), num_blocks=4, name="layer", group=None):
        self.shape, self.dims, self.blocks = shape, dims, num_blocks * shape.kernel_blocks
        self.heads, self.first_head = max(1, all_heads // shape.tp), rank * all_heads // shape.tp
        size = self.blocks * (shape.kernel_tokens * self.heads * sum(dims) + 24) + 16
        self.memory = torch.randint(-(2**15), 2**15, (size,), dtype=torch.int16)
        shards, head_major = min(shape.tp, all_heads), "head-major" in shape.order
        spec = LayerSpec(0, self.heads, rank * shards // shape.tp, shards, 1, head_major, nz=shape.order == "nz")
        self.layout = describe(
            {name: self._tensors(self.memory)}, {name: spec}, [group or CacheGroup(shape.block_size)], num_blocks
        )

    def _tensors(self, memory):
        order, tokens, tensors, offset = self.shape.order, self.shape.kernel_tokens, [], 8
        page = tokens * self.heads * sum(self.dims) + (24 if order == "padded" else 0)
        inner = (self.heads, tokens) if "head-major" in order else (tokens, self.heads)
        for dim in self.dims:
            size, split = tokens * self.heads * dim, order in ("token-major", "head-major", "nz")
            row = sum(self.dims) if order == "interleaved" else dim
            strides = size if split else page, inner[1] * row, row, 1
            tensors.append(memory.as_strided((self.blocks, *inner, dim), strides, offset))
            offset += self.blocks * size if split else dim if order == "interleaved" else size
        return tuple(tensors)

    def views(self, memory):
        if self.shape.order == "nz":
            tokens = self.shape.kernel_tokens
            return [each.view(self.blocks, 1, -1, tokens, 16).permute(0, 3, 1, 2, 4) for each in self._tensors(memory)]
        tensors = (each.transpose(1, 2) if "head-major" in self.shape.order else each for each in self._tensors(memory))
        return [each.unflatten(3, (-1, 16)) for each in tensors]

    def slots(self, table, tokens):
        slots = torch.tensor(table)[tokens // self.shape.block_size] * self.shape.block_size
        slots += tokens % self.shape.block_size
        return slots // self.shape.kernel_tokens, slots % self.shape.kernel_tokens


@st.composite
def pairs(draw):
    heads = draw(st.sampled_from((1, 1, 2, 4, 6)))
    sizes = [size for size in (1, 2, 3, 4, 6, 8) if heads % size == 0 or size % heads == 0]
    orders = ORDERS + ("nz",) * (4 if heads == 1 else 0)
    shapes = st.builds(
        Shape, st.sampled_from(orders), st.sampled_from(sizes), st.sampled_from((1, 2, 4, 6)), st.integers(1, 3)
    )
    return heads, draw(shapes), draw(shapes)


@settings(max_examples=250, deadline=None)
@given(pairs(), st.sampled_from(((16, 16), (32, 16), (48,))), st.integers(1, 40), st.booleans(), st.data())
def test_plan_and_copier_equal_indexing(pair, dims, tokens, staged, data):
    heads, *shapes = pair
    counts, generator = [-(-tokens // shape.block_size) for shape in shapes], random.Random(data.draw(st.integers()))
    tables = [generator.sample(range(1, count + 3), count) for count in counts]
    if data.draw(st.booleans(), label="neighbouring blocks"):
        tables = [sorted(table) for table in tables]
    skipped = data.draw(st.integers(0, counts[1] - 1), label="blocks before D's window")
    tables[1][:skipped] = [NULL_BLOCK] * skipped
    start = data.draw(st.integers(0, counts[1] - 1), label="blocks that D has") * shapes[1].block_size
    cuts = sorted({start, *data.draw(st.lists(st.integers(start, tokens), max_size=4), label="chunks"), tokens})
    sources = [Rank(shapes[0], rank, heads, dims, counts[0] + 3) for rank in range(shapes[0].tp)]
    target = Rank(shapes[1], data.draw(st.integers(0, shapes[1].tp - 1), label="rank"), heads, dims, counts[1] + 3)
    owners = {}
    for source in sources:  # Ranks that share a head hold the same values.
        source.memory.copy_(owners.setdefault(source.first_head, source).memory)

    staging = torch.zeros(2 * target.memory.nbytes, dtype=torch.uint8)
    memories = [staging, target.memory, *(source.memory for source in sources)]
    copier = Copier(Device(), [Region(memory.data_ptr(), memory.nbytes) for memory in memories])
    spread = data.draw(st.integers(0, 8), label="spread")
    routes = find_routes([source.layout for source in sources], target.layout, spread)
    planner, expected = Planner([tables[0]], [tables[1]], tokens), target.memory.clone()
    piece, first = gcd(shapes[0].kernel_tokens, shapes[1].kernel_tokens), max(start, skipped * shapes[1].block_size)
    moved_bytes = 0
    for low, high in pairwise(cuts):
        for plan in planner.plans(routes, low, high):
            moved_bytes += plan.nbytes
            for step in (plan.packing(staging.data_ptr()), plan.unpacking(staging.data_ptr())) if staged else (plan,):
                copier.copy([step])
        # A chunk never reads a token that P has yet to compute, but the last one takes its whole piece.
        end = -(-tokens // piece) * piece if high == tokens else high // piece * piece
        moved = torch.arange(first, max(first, end))
        for index, view in enumerate(target.views(expected)):
            rows = [owner.views(owner.memory)[index][owner.slots(tables[0], moved)] for owner in owners.values()]
            view[target.slots(tables[1], moved)] = torch.cat(rows, 1).narrow(1, target.first_head, target.heads)
        assert torch.equal(target.memory, expected)
    assert moved_bytes == len(moved) * target.heads * sum(dims) * 2, "some byte moved twice"


def test_equal_pages_move_as_one_run_for_each_stretch_of_blocks():
    source, target = Rank(Shape(), 0, num_blocks=8), Rank(Shape(), 0, num_blocks=8)
    (route,) = find_routes([source.layout], target.layout)
    (plan,), page = Planner([[1, 2, 3, 7]], [[4, 5, 6, 7]], 16).plans([route], 0, 16), 4 * 2 * 32 * 2
    assert (plan.length.tolist(), plan.repeats) == ([3 * page, page], ())
    (falling,) = Planner([[7, 3, 2, 1]], [[7, 6, 5, 4]], 16).plans([route], 0, 16)
    assert falling.length.tolist() == [3 * page, page]


def test_k_and_v_of_one_page_are_one_run_at_a_source_of_higher_tp():
    sources, target = [Rank(Shape(tp=2), rank, num_blocks=8) for rank in range(2)], Rank(Shape(), 0, num_blocks=8)
    routes = find_routes([source.layout for source in sources], target.layout)
    assert [route.rank for route in routes] == [0, 1]
    (plan,) = Planner([[5, 3]], [[1, 2]], 8).plans(routes[:1], 0, 8)
    assert plan.packing(0).collapsed().length.tolist() == [plan.nbytes // 2] * 2


def test_readers_of_a_shared_head_spread_over_its_holders():
    sources = [Rank(Shape(tp=4), rank, all_heads=1).layout for rank in range(4)]
    target = Rank(Shape(), 0, all_heads=1).layout
    assert [find_routes(sources, target, spread)[0].rank for spread in range(5)] == [0, 1, 2, 3, 0]


def test_a_state_moves_from_the_block_of_the_last_token_and_only_at_the_end():
    source, target = (Rank(Shape(), 0, group=CacheGroup(size, recurrent=True)) for size in (4, 4096))
    (route,) = find_routes([source.layout], target.layout)
    planner, page = Planner([[NULL_BLOCK, 3, 1]], [[2]], 8), 4 * 2 * 32 * 2
    assert planner.plans([route], 0, 7) == []
    plan = planner.plans([route], 7, 8)[0].shifted(-route.source_address, -route.target_address)
    assert (plan.source.tolist(), plan.target.tolist(), plan.length.tolist()) == ([3 * page], [2 * page], [page])


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [([1], [1, 2], "too short"), ([1, 2], [1], "too short"), ([NULL_BLOCK, 2], [1, 2], "no longer holds token 0")],
)
def test_block_lists_are_never_cut_to_fit(source, target, message):
    (route,) = find_routes([Rank(Shape(), 0).layout], Rank(Shape(), 0).layout)
    with pytest.raises(ValueError, match=message):
        Planner([source], [target], 8).plans([route], 0, 8)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"name": "other"}, {}, "layer layer is missing"),
        ({"shape": Shape(tp=2)}, {}, "shard 1 of layer layer is missing"),
        ({"all_heads": 4}, {}, "number of KV heads of layer differs: 4 at the source, 2 here"),
        ({"dims": (16, 32)}, {}, "head size"),
        ({"dims": (32,)}, {}, "number of cache tensors"),
        ({"group": CacheGroup(4, recurrent=True)}, {}, "recurrent state"),
        ({"group": CacheGroup(4, 7)}, {}, "--disable-hybrid-kv-cache-manager to both"),
        ({"group": CacheGroup(4, 7)}, {"group": CacheGroup(4, 15)}, "attention window"),
        (
            {"group": CacheGroup(4, 7)},
            {"shape": Shape(kernel_blocks=2), "group": CacheGroup(8, 7)},
            "block size of the sliding",
        ),
    ],
)
def test_unlike_layouts_are_refused_by_name(theirs, ours, message):
    source, target = (Rank(**{"shape": Shape(), "rank": 0, **fields}).layout for fields in (theirs, ours))
    with pytest.raises(Unsupported, match=message):
        find_routes([source], target)


@pytest.mark.parametrize(
    ("tensor", "spec", "message"),
    [
        (torch.zeros(4, 2, 4, 2, 16), LayerSpec(0, 2), "no axis for 2 heads"),
        (torch.zeros(3, 4, 2, 16), LayerSpec(0, 2), "does not hold 4 blocks of 4 tokens"),
        (torch.zeros(8, 3, 2, 16), LayerSpec(0, 2), "does not hold 4 blocks of 4 tokens"),
        (torch.zeros(4, 4, 16, 2).transpose(2, 3), LayerSpec(0, 2), "not contiguous"),
        (torch.zeros(4, 4, 1, 24), LayerSpec(0, nz=True), "multiples of 16"),
    ],
)
def test_a_tensor_whose_order_is_unclear_is_refused(tensor, spec, message):
    with pytest.raises(Unsupported, match=f"cache of layer .*{message}"):
        describe({"layer": tensor}, {"layer": spec}, [CacheGroup(4)], 4)


def test_shared_and_overlapping_views_are_described_once():
    pages = torch.zeros(4, 4 * 20, dtype=torch.int8)
    keys, scales = pages[:, :64].view(4, 4, 1, 16), pages[:, 64:].view(torch.float32).view(4, 4, 1, 1)
    cache = keys, scales, pages.view(4, 4, 1, 20)
    specs = {"owner": LayerSpec(0), "sharer": LayerSpec(0), "other group": LayerSpec(1)}
    layout = describe(dict.fromkeys(specs, cache), specs, [CacheGroup(4), CacheGroup(4, 3)], 4)
    assert [(layer.name, [view.width for view in layer.views]) for layer in layout.layers] == [
        ("owner", [80]),
        ("other group", [80]),
    ]
    assert regions_of(cache, False) == [Region(pages.data_ptr(), pages.nbytes)]


def test_token_shards_overlap_exactly_when_both_hold_some_token():
    tokens = np.arange(720)
    shards = [
        TokenShard(index, count, turn) for count in (1, 2, 3, 4) for turn in (1, 2, 3, 4) for index in range(count)
    ]
    for one, other in itertools.product(shards, shards):
        assert one.overlaps(other) == bool(len(one.among(other.among(tokens))))
        assert one.positions(one.among(tokens)).tolist() == list(range(720 // one.count))
