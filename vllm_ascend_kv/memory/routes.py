"""Routes map one set of layouts to another, whatever their sharding and block sizes. A planner adds block tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

import numpy as np

from vllm_ascend_kv.memory.layout import NULL_BLOCK, CacheGroup, Layer, Layout, TensorView, Unsupported, views_like
from vllm_ascend_kv.memory.plan import Int64Array, Plan, Repeat


class CacheSide(NamedTuple):
    """How to find a piece (see `Geometry`) in the source's or the target's cache. Strides are in bytes."""

    group: int
    block_size: int
    kernel_tokens: int
    kernel_stride: int
    piece_stride: int


class Geometry(NamedTuple):
    """All of a route but its addresses, so that most layers share one.

    A route moves pieces of `piece_tokens` tokens: the most that always lie within one kernel block on both sides. A
    piece is a run of `length` bytes, with `repeats`.
    """

    source: CacheSide
    target: CacheSide
    piece_tokens: int
    recurrent: bool
    length: int
    repeats: tuple[Repeat, ...]


@dataclass(frozen=True, slots=True)
class Route:
    """How the source rank `rank` fills its share of one target tensor. Layers are positions in their own layouts."""

    rank: int
    source_layer: int
    target_layer: int
    source_address: int
    target_address: int
    geometry: Geometry


def find_routes(sources: Sequence[Layout], target: Layout, spread: int = 0) -> list[Route]:
    """The routes that fill every layer of `target`. `spread` picks among the ranks that hold the same heads."""
    holders: dict[str, dict[int, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for rank, layout in enumerate(sources):
        for position, layer in enumerate(layout.layers):
            holders[layer.name][layer.shard].append((rank, position))
    routes: list[Route] = []
    for target_position, layer in enumerate(target.layers):
        if layer.name not in holders:
            raise Unsupported(f"layer {layer.name} is missing at the source")
        rank, position = next(iter(holders[layer.name].values()))[0]
        shards = sources[rank].layers[position].shards
        for shard in range(layer.shard * shards // layer.shards, -(-(layer.shard + 1) * shards // layer.shards)):
            if not (replicas := holders[layer.name].get(shard)):
                raise Unsupported(f"shard {shard} of layer {layer.name} is missing at the source")
            rank, position = replicas[spread % len(replicas)]
            if sources[rank].layers[position].shards != shards:
                raise Unsupported(f"the source's ranks disagree about how layer {layer.name} is sharded")
            for addresses, geometry in _layer_moves(sources[rank], sources[rank].layers[position], target, layer):
                _append(routes, Route(rank, position, target_position, *addresses, geometry))
    return routes


def _layer_moves(
    source_layout: Layout, source: Layer, target_layout: Layout, target: Layer
) -> Iterator[tuple[tuple[int, int], Geometry]]:
    """Check that the two layers hold the same kind of KV, and yield each tensor's base addresses and geometry."""

    def require_equal(what: str, theirs: object, ours: object) -> None:
        if theirs != ours:
            raise Unsupported(f"{what} of {target.name} differs: {theirs} at the source, {ours} here")

    source_group, target_group = source_layout.groups[source.group], target_layout.groups[target.group]
    require_equal("the use of recurrent state", source_group.recurrent, target_group.recurrent)
    source_views, target_views = views_like(source, target), views_like(target, source)
    require_equal("the number of cache tensors", len(source_views), len(target_views))
    if target_group.recurrent:
        require_equal("the tensor-parallel size for the recurrent state", source.shards, target.shards)
    if source_group.reach is not None:
        if target_group.reach is None:
            raise Unsupported(
                f"the source keeps only a window of {target.name}, and this engine needs all of it; "
                "pass --disable-hybrid-kv-cache-manager to both or to neither"
            )
        require_equal("the attention window", source_group.reach, target_group.reach)
        # Otherwise the target's first block of the window could begin before the source's.
        if source_group.block_size % target_group.block_size:
            require_equal("the block size of the sliding window", source_group.block_size, target_group.block_size)
    for theirs, ours in zip(source_views, target_views, strict=True):
        if theirs.is_whole_blocks and ours.is_whole_blocks:  # Their encodings include their shapes.
            require_equal("the format, block size or TP size of the unsplittable cache", theirs.encoding, ours.encoding)
        require_equal("the cache dtype or encoding", theirs.encoding, ours.encoding)
        require_equal("the number of KV heads", theirs.heads.count * source.shards, ours.heads.count * target.shards)
        require_equal("the head size", theirs.tiles.count * theirs.width, ours.tiles.count * ours.width)
        if theirs.tiles.count > 1 and ours.tiles.count > 1:
            require_equal("the tile width", theirs.width, ours.width)
        if not target_group.recurrent:
            require_equal("tokens per row", theirs.tokens / theirs.rows.count, ours.tokens / ours.rows.count)
        if source_group.block_size % theirs.tokens or max(theirs.width, ours.width) % min(theirs.width, ours.width):
            raise Unsupported(f"the blocks or tiles of {target.name} at the source do not divide evenly")
        their_first, our_first = source.shard * theirs.heads.count, target.shard * ours.heads.count
        first = max(their_first, our_first)
        heads = min(their_first + theirs.heads.count, our_first + ours.heads.count) - first
        addresses = (
            theirs.address + (first - their_first) * theirs.heads.stride,
            ours.address + (first - our_first) * ours.heads.stride,
        )
        yield addresses, _geometry((source.group, source_group, theirs), (target.group, target_group, ours), heads)


def _geometry(
    source: tuple[int, CacheGroup, TensorView], target: tuple[int, CacheGroup, TensorView], heads: int
) -> Geometry:
    _, _, theirs = source
    _, target_group, ours = target
    piece_tokens = gcd(theirs.tokens, ours.tokens)
    rows = max(1, piece_tokens * ours.rows.count // ours.tokens)
    length = min(theirs.width, ours.width)
    tile_strides = (view.tiles.stride if view.tiles.count > 1 else length for view in (theirs, ours))
    dimensions = [
        Repeat(rows, theirs.rows.stride, ours.rows.stride),
        Repeat(heads, theirs.heads.stride, ours.heads.stride),
        Repeat(ours.tiles.count * ours.width // length, *tile_strides),
    ]
    repeats: list[Repeat] = []
    for repeat in sorted((d for d in dimensions if d.count > 1), key=lambda d: d.target_stride):
        if not repeats and repeat.source_stride == repeat.target_stride == length:
            length *= repeat.count
        else:
            repeats.insert(0, repeat)
    source_side, target_side = (
        CacheSide(index, group.block_size, view.tokens, view.block_stride, rows * view.rows.stride)
        for index, group, view in (source, target)
    )
    return Geometry(source_side, target_side, piece_tokens, target_group.recurrent, length, tuple(repeats))


def _append(routes: list[Route], route: Route) -> None:
    """Add a route, or extend the last one if their tensors are adjacent on both sides, as K and V may be."""
    last = routes[-1] if routes else None
    if (
        last is not None
        and (last.rank, last.source_layer, last.target_layer) == (route.rank, route.source_layer, route.target_layer)
        and not route.geometry.repeats
        and last.geometry._replace(length=0) == route.geometry._replace(length=0)
        and route.source_address - last.source_address == last.geometry.length
        and route.target_address - last.target_address == last.geometry.length
    ):
        routes[-1] = replace(last, geometry=last.geometry._replace(length=last.geometry.length + route.geometry.length))
    else:
        routes.append(route)


class Planner:
    """Plans the first `tokens` tokens of one request. Each side has a block table for each of its groups."""

    def __init__(self, source: Sequence[Sequence[int]], target: Sequence[Sequence[int]], tokens: int) -> None:
        self._source = [np.asarray(table, np.int64) for table in source]
        self._target = [np.asarray(table, np.int64) for table in target]
        self._tokens = tokens
        self._relative_plans: dict[tuple[Geometry, int, int], Plan] = {}

    def plan(self, route: Route, start: int, stop: int) -> Plan:
        """The plan for the pieces that end after token `start` and no later than token `stop`.

        When `stop` reaches the request's last token, that token's whole piece is included. Pieces whose target is the
        null block are skipped. A missing source block raises ValueError.
        """
        key = route.geometry, start, stop
        if key not in self._relative_plans:
            self._relative_plans[key] = self._relative_plan(*key)
        return self._relative_plans[key].shifted(route.source_address, route.target_address)

    def _relative_plan(self, geometry: Geometry, start: int, stop: int) -> Plan:
        piece, is_last = geometry.piece_tokens, stop >= self._tokens
        if geometry.recurrent:
            tokens = np.array([self._tokens - 1] if is_last else [], np.int64)
        else:
            tokens = np.arange(start - start % piece, self._tokens if is_last else stop - stop % piece, piece)
        target_blocks = _blocks(self._target, geometry.target, tokens)
        wanted = np.flatnonzero(target_blocks != NULL_BLOCK)
        # vLLM frees blocks last first, so neighbours often come back in falling order. Sorted, they merge.
        wanted = wanted[target_blocks[wanted].argsort(kind="stable")]
        tokens, target_blocks = tokens[wanted], target_blocks[wanted]
        source_blocks = _blocks(self._source, geometry.source, tokens)
        if (source_blocks == NULL_BLOCK).any():
            raise ValueError(f"the source no longer holds token {tokens[source_blocks == NULL_BLOCK][0]}")
        return Plan(
            _offsets(geometry.source, source_blocks, tokens, piece),
            _offsets(geometry.target, target_blocks, tokens, piece),
            np.full(len(tokens), geometry.length, np.int64),
            geometry.repeats,
        ).merged()


def _blocks(tables: list[Int64Array], side: CacheSide, tokens: Int64Array) -> Int64Array:
    positions = tokens // side.block_size
    if side.group >= len(tables) or (len(tokens) and positions[-1] >= len(tables[side.group])):
        raise ValueError(f"the block table of cache group {side.group} is too short for this prompt")
    return tables[side.group][positions]


def _offsets(side: CacheSide, blocks: Int64Array, tokens: Int64Array, piece_tokens: int) -> Int64Array:
    kernel_blocks = (blocks * side.block_size + tokens % side.block_size) // side.kernel_tokens
    return kernel_blocks * side.kernel_stride + tokens % side.kernel_tokens // piece_tokens * side.piece_stride
