"""Routes map one set of layouts to another, whatever their sharding and block sizes. A planner adds block tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

from msgspec import structs

from vllm_ascend_kv.memory.layout import CacheGroup, Layer, Layout, TensorView, TokenShard, Unsupported, views_like
from vllm_ascend_kv.memory.plan import Quantiser, Repeat

# By layer name and the tensor's position. Each covers all the channels of the rank.
Quantisers = Mapping[tuple[str, int], Quantiser]


class CacheSide(NamedTuple):
    """How to find a piece (see `Geometry`) in the source's or the target's cache. Strides are in bytes."""

    group: int
    block_size: int
    shard: TokenShard
    kernel_tokens: int
    kernel_stride: int
    piece_stride: int


class Geometry(NamedTuple):
    """All of a route but its addresses, so that most layers share one.

    A route moves pieces of `piece_tokens` tokens: the most that always lie within one kernel block of one rank on both
    sides. A piece is a run of `length` bytes, with `repeats`.
    """

    source: CacheSide
    target: CacheSide
    piece_tokens: int
    length: int
    repeats: tuple[Repeat, ...]
    recurrent: bool  # This and the next two are as in `CacheGroup`.
    row_tokens: int
    replayed: bool
    is_draft: bool


@dataclass(frozen=True, slots=True)
class Route:
    """How the source rank `rank` fills its share of one target tensor. Layers are positions in their own layouts."""

    rank: int
    source_layer: int
    target_layer: int
    source_address: int
    target_address: int
    geometry: Geometry
    quantiser: Quantiser | None = None


class _Part(NamedTuple):
    """One rank's view of a tensor, in its place among all ranks."""

    rank: int
    position: int  # The layer's, in that rank's layout.
    layer: Layer
    group: CacheGroup
    view: TensorView

    @property
    def shard(self) -> int:
        return self.layer.shard // self.view.copies

    @property
    def shards(self) -> int:
        return self.layer.shards // self.view.copies


def find_routes(
    sources: Sequence[Layout], target: Layout, spread: int = 0, quantisers: Quantisers | None = None
) -> list[Route]:
    """The routes that fill every layer of `target`, except those of a draft that the source lacks.

    `spread` picks among the ranks that hold the same bytes.
    """
    holders: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for rank, layout in enumerate(sources):
        for position, layer in enumerate(layout.layers):
            holders[layer.name].append((rank, position))
    routes: list[Route] = []
    used: set[int] = set()
    for position, layer in enumerate(target.layers):
        if layer.name not in holders:
            if layer.is_draft:
                continue
            raise Unsupported(f"layer {layer.name} is missing at the source")
        of_layer = []
        for index, (ours, parts) in enumerate(_tensors(sources, holders[layer.name], target, position)):
            quantiser = (quantisers or {}).get((layer.name, index)) if ours.view in layer.segments else None
            for replicas in _replicas(parts, ours):
                # Each further rank costs a link and its own announcements.
                choices = [part for part in replicas if part.rank in used] or replicas
                theirs = choices[spread % len(choices)]
                used.add(theirs.rank)
                of_layer.append(_route(theirs, ours, quantiser))
        for route in sorted(of_layer, key=lambda route: route.rank):
            _append(routes, route)
    return routes


def _tensors(
    sources: Sequence[Layout], holders: list[tuple[int, int]], target: Layout, position: int
) -> Iterator[tuple[_Part, list[_Part]]]:
    """For each tensor of one layer: the target's part, and all the source's."""
    layer = target.layers[position]
    group = target.groups[layer.group]
    views = layer.views
    by_rank: list[list[_Part]] = []
    for rank, their_position in holders:
        theirs = sources[rank].layers[their_position]
        their_group = sources[rank].groups[theirs.group]
        _require_same_reach(layer.name, their_group, group)
        if not group.recurrent:  # A quantised cache can be made from its segments, but it does not hold them.
            theirs = structs.replace(theirs, segments=())
        elif not (theirs.segments and layer.segments):
            _require_equal(layer.name, "the tensor-parallel size for the recurrent state", theirs.shards, layer.shards)
        if not by_rank:
            views = views_like(layer, theirs)
        their_views = views_like(theirs, layer)
        _require_equal(layer.name, "the number of cache tensors", len(their_views), len(views))
        by_rank.append([_Part(rank, their_position, theirs, their_group, view) for view in their_views])
    for view, *parts in zip(views, *by_rank, strict=True):
        yield _Part(0, position, layer, group, view), parts


def _replicas(parts: list[_Part], ours: _Part) -> Iterator[list[_Part]]:
    """For each share of our heads and tokens that the source keeps apart, the parts that hold it."""
    name = ours.layer.name
    cuts = {(part.shards, part.view.token_shard.count, part.view.token_shard.interleave) for part in parts}
    if len(cuts) > 1:
        raise Unsupported(f"the source's ranks disagree about how layer {name} is sharded")
    shards, token_shards, interleave = cuts.pop()
    if token_shards > len(parts):
        raise Unsupported(f"the source has only {len(parts)} of {token_shards} context-parallel shards of {name}")
    holders = defaultdict(list)
    for part in parts:
        holders[part.shard, part.view.token_shard.index].append(part)
    for shard in range(ours.shard * shards // ours.shards, -(-(ours.shard + 1) * shards // ours.shards)):
        for index in range(token_shards):
            if TokenShard(index, token_shards, interleave).overlaps(ours.view.token_shard):
                if (shard, index) not in holders:
                    raise Unsupported(f"shard {shard} of layer {name} is missing at the source")
                yield holders[shard, index]


def _require_equal(name: str, what: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise Unsupported(f"{what} of {name} differs: {theirs} at the source, {ours} here")


def _require_same_reach(name: str, theirs: CacheGroup, ours: CacheGroup) -> None:
    """The source must keep every token that the target needs."""
    _require_equal(name, "the use of recurrent state", theirs.recurrent, ours.recurrent)
    if theirs.reach is not None:
        if ours.reach is None:
            raise Unsupported(
                f"the source keeps only a window of {name}, and this engine needs all of it; "
                "pass --disable-hybrid-kv-cache-manager to both or to neither"
            )
        _require_equal(name, "the attention window", theirs.reach, ours.reach)
        # Otherwise the target's first block of the window could begin before the source's.
        if theirs.block_size % ours.block_size:
            _require_equal(name, "the block size of the sliding window", theirs.block_size, ours.block_size)


def _require_same_kv(source: _Part, target: _Part) -> None:
    name, theirs, ours = target.layer.name, source.view, target.view
    if theirs.is_whole_blocks and ours.is_whole_blocks:  # Their encodings include their shapes.
        sizes = "num_speculative_tokens" if target.group.recurrent else "block size"  # A ring has a row for each draft.
        what = f"the format, {sizes} or TP size of the unsplittable cache"
        _require_equal(name, what, theirs.encoding, ours.encoding)
    _require_equal(name, "the cache dtype or encoding", theirs.encoding, ours.encoding)
    what = "the width of the recurrent state" if target.group.recurrent else "the number of KV heads"
    _require_equal(name, what, theirs.heads.count * source.shards, ours.heads.count * target.shards)
    _require_equal(name, "the head size", theirs.tiles.count * theirs.width, ours.tiles.count * ours.width)
    if theirs.tiles.count > 1 and ours.tiles.count > 1:
        _require_equal(name, "the tile width", theirs.width, ours.width)
    if not target.group.recurrent:
        _require_equal(name, "tokens per row", theirs.tokens / theirs.rows.count, ours.tokens / ours.rows.count)
        if _piece_tokens(theirs, ours) * ours.rows.count % ours.tokens:
            raise Unsupported(f"--cp-kv-cache-interleave-size cuts through the rows or unsplittable blocks of {name}")
    held = source.group.block_size / theirs.token_shard.count
    is_uneven = held % theirs.tokens or held % theirs.token_shard.interleave
    if is_uneven or max(theirs.width, ours.width) % min(theirs.width, ours.width):
        raise Unsupported(f"the blocks or tiles of {name} at the source do not divide evenly")


def _piece_tokens(*views: TensorView) -> int:
    turns = (view.token_shard.interleave for view in views if view.token_shard.count > 1)
    return gcd(*(view.tokens for view in views), *turns)


def _route(source: _Part, target: _Part, quantiser: Quantiser | None) -> Route:
    _require_same_kv(source, target)
    theirs, ours = source.view, target.view
    their_first, our_first = source.shard * theirs.heads.count, target.shard * ours.heads.count
    first = max(their_first, our_first)
    heads = min(their_first + theirs.heads.count, our_first + ours.heads.count) - first
    if quantiser:
        head_size, skipped = len(quantiser.channels) // ours.heads.count, first - our_first
        quantiser = replace(quantiser, channels=range(skipped * head_size, (skipped + heads) * head_size))
    return Route(
        source.rank,
        source.position,
        target.position,
        theirs.address + (first - their_first) * theirs.heads.stride,
        ours.address + (first - our_first) * ours.heads.stride,
        _geometry(source, target, heads, is_quantised=quantiser is not None),
        quantiser,
    )


def _geometry(source: _Part, target: _Part, heads: int, is_quantised: bool) -> Geometry:
    theirs, ours, group = source.view, target.view, target.group
    piece_tokens = _piece_tokens(theirs, ours)
    # A convolution state has its history in its first rows, and after those a scratch row for each draft token.
    rows = min(theirs.rows.count, ours.rows.count) if group.recurrent else piece_tokens * ours.rows.count // ours.tokens
    length = min(theirs.width, ours.width)
    tile_strides = (view.tiles.stride if view.tiles.count > 1 else length for view in (theirs, ours))
    dimensions = [
        Repeat(rows, theirs.rows.stride, ours.rows.stride),
        Repeat(heads, theirs.heads.stride, ours.heads.stride),
        Repeat(ours.tiles.count * ours.width // length, *tile_strides),
    ]
    repeats: list[Repeat] = []
    if is_quantised:  # A quantiser takes whole rows, with their channels in order.
        repeats = dimensions
    else:
        for repeat in sorted((d for d in dimensions if d.count > 1), key=lambda d: d.target_stride):
            if not repeats and repeat.source_stride == repeat.target_stride == length:
                length *= repeat.count
            else:
                repeats.insert(0, repeat)
    source_side, target_side = (
        CacheSide(
            part.layer.group,
            part.group.block_size,
            part.view.token_shard,
            part.view.tokens,
            part.view.block_stride,
            0 if group.recurrent else rows * part.view.rows.stride,
        )
        for part in (source, target)
    )
    return Geometry(
        source_side,
        target_side,
        piece_tokens,
        length,
        tuple(repeats),
        group.recurrent,
        group.row_tokens,
        group.replayed,
        target.layer.is_draft,
    )


def _append(routes: list[Route], route: Route) -> None:
    """Add a route, or make it a part of the last one."""
    if routes and (geometry := _joint_geometry(routes[-1], route)):
        routes[-1] = replace(routes[-1], geometry=geometry)
    else:
        routes.append(route)


def _joint_geometry(first: Route, second: Route) -> Geometry | None:
    """One that covers both routes, if their tensors share their pages on both sides, as K and V may."""
    geometry = first.geometry
    places = {(route.rank, route.source_layer, route.target_layer) for route in (first, second)}
    if len(places) > 1 or first.quantiser or second.quantiser:
        return None
    step = Repeat(2, second.source_address - first.source_address, second.target_address - first.target_address)
    if not geometry.repeats:
        is_adjacent = step.source_stride == step.target_stride == geometry.length
        if is_adjacent and geometry._replace(length=second.geometry.length) == second.geometry:
            return geometry._replace(length=geometry.length + second.geometry.length)
    elif (
        geometry == second.geometry
        and 0 < step.source_stride < geometry.source.kernel_stride
        and 0 < step.target_stride < geometry.target.kernel_stride
    ):
        return geometry._replace(repeats=(step, *geometry.repeats))
    return None
