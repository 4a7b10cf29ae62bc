"""Turns routes into plans, with the block tables of one request."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from vllm_ascend_kv.memory.layout import NULL_BLOCK
from vllm_ascend_kv.memory.plan import Int64Array, Plan, concatenated
from vllm_ascend_kv.memory.routes import CacheSide, Geometry, Route


class _Places(NamedTuple):
    """Where pieces lie in one side's cache: for each, its kernel block and its number within that."""

    kernel_blocks: Int64Array
    pieces: Int64Array

    @classmethod
    def of(cls, side: CacheSide, blocks: Int64Array, tokens: Int64Array, piece_tokens: int) -> "_Places":
        slots = side.shard.positions(blocks * side.block_size + tokens % side.block_size)
        kernel_blocks, rows = np.divmod(slots, side.kernel_tokens)
        return cls(kernel_blocks, rows // piece_tokens)

    def offsets(self, side: CacheSide) -> Int64Array:
        return self.kernel_blocks * side.kernel_stride + self.pieces * side.piece_stride


class Planner:
    """Plans the first `tokens` tokens of one request. Each side has a block table for each of its groups."""

    def __init__(self, source: Sequence[Sequence[int]], target: Sequence[Sequence[int]], tokens: int) -> None:
        self._source = [np.asarray(table, np.int64) for table in source]
        self._target = [np.asarray(table, np.int64) for table in target]
        self._tokens = tokens
        self._places: dict[tuple[Geometry, int, int], tuple[_Places, _Places]] = {}
        self._relative_plans: dict[tuple[int, int], dict[Geometry, Plan]] = defaultdict(dict)

    def plans(self, routes: Iterable[Route], start: int, stop: int) -> list[Plan]:
        """As few plans as hold the routes' pieces that end after token `start` and no later than token `stop`.

        When `stop` reaches the request's last token, that token's whole piece is included. Pieces whose target is the
        null block are skipped. A missing source block raises ValueError, unless the layer is a draft's.
        """
        known = self._relative_plans[start, stop]
        alike: dict[Hashable, list[tuple[Route, Plan]]] = defaultdict(list)
        for route in routes:
            geometry = route.geometry
            if (plan := known.get(geometry)) is None:
                plan = known[geometry] = self._relative_plan(geometry, start, stop)
            if len(plan):
                alike[geometry.repeats and (geometry.repeats, geometry.length), route.quantiser].append((route, plan))
        return [_placed(*zip(*members, strict=True)) for members in alike.values()]

    def _relative_plan(self, geometry: Geometry, start: int, stop: int) -> Plan:
        # A layer's tensors mostly differ only in their bytes, and so have their pieces in the same places.
        source, target = geometry.source, geometry.target
        key = geometry._replace(source=_in_tokens(source), target=_in_tokens(target), length=0, repeats=()), start, stop
        if (places := self._places.get(key)) is None:
            places = self._places[key] = self._find_places(*key)
        length = np.full(len(places[0].kernel_blocks), geometry.length, np.int64)
        return Plan(places[0].offsets(source), places[1].offsets(target), length, geometry.repeats).merged()

    def _find_places(self, geometry: Geometry, start: int, stop: int) -> tuple[_Places, _Places]:
        """In the source and in the target."""
        tokens = self._first_tokens(geometry, start, stop)
        source_blocks = _blocks(self._source, geometry.source, tokens)
        target_blocks = _blocks(self._target, geometry.target, tokens)
        wanted = np.flatnonzero(target_blocks != NULL_BLOCK)
        if (is_missing := source_blocks[wanted] == NULL_BLOCK).any():
            if not geometry.is_draft:
                raise ValueError(f"the source no longer holds token {tokens[wanted[is_missing]][0]}")
            wanted = wanted[~is_missing]
        # vLLM frees blocks last first, so neighbours often come back in falling order. Sorted, they merge.
        wanted = wanted[target_blocks[wanted].argsort(kind="stable")]
        return (
            _Places.of(geometry.source, source_blocks[wanted], tokens[wanted], geometry.piece_tokens),
            _Places.of(geometry.target, target_blocks[wanted], tokens[wanted], geometry.piece_tokens),
        )

    def _first_tokens(self, geometry: Geometry, start: int, stop: int) -> Int64Array:
        """The first token of each piece that both ranks hold. For a state, the last token that it has seen."""
        piece, is_last = geometry.piece_tokens, stop >= self._tokens
        if geometry.recurrent:
            return np.array([self._tokens - 1] if is_last else [], np.int64)
        end = self._tokens - self._tokens % geometry.row_tokens if is_last else stop - stop % piece
        tokens = np.arange(start - start % piece, end, piece)
        return geometry.source.shard.among(geometry.target.shard.among(tokens))


def _placed(routes: Sequence[Route], relative_plans: Sequence[Plan]) -> Plan:
    """One plan of all the entries, each moved to its route's tensors."""
    plan, first = concatenated(relative_plans), routes[0]
    if len(routes) == 1:  # Then `plan` is the cached one, and not a copy.
        source, target = plan.source + first.source_address, plan.target + first.target_address
    else:
        source, target, entries = plan.source, plan.target, [len(each.source) for each in relative_plans]
        source += np.array([route.source_address for route in routes]).repeat(entries)
        target += np.array([route.target_address for route in routes]).repeat(entries)
    return Plan(source, target, plan.length, plan.repeats, first.quantiser)


def _blocks(tables: list[Int64Array], side: CacheSide, tokens: Int64Array) -> Int64Array:
    positions = tokens // side.block_size
    if side.group >= len(tables) or (len(tokens) and positions[-1] >= len(tables[side.group])):
        raise ValueError(f"the block table of cache group {side.group} is too short for this prompt")
    return tables[side.group][positions]


def _in_tokens(side: CacheSide) -> CacheSide:
    return side._replace(kernel_stride=0, piece_stride=0)
