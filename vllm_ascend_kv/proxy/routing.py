"""Chooses a request's engines: P by its queue and the prefixes that it may have cached, D by its open sequences."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import xxhash

from vllm_ascend_kv.proxy.engines import EngineInstance, Health

BYTES_PER_TOKEN = 4  # The proxy has no tokenizer; an estimate is enough to compare engines.
SHORTEST_PREFIX_BYTES = 256

_turns = itertools.count(1)


def prefixes_of(prompt: bytes) -> Iterator[tuple[int, int]]:
    """(length, hash) of ever longer prefixes. The steps grow, so a huge prompt has only a few dozen."""
    view, digest, start, end = memoryview(prompt), 0, 0, SHORTEST_PREFIX_BYTES
    while end <= len(prompt):
        digest = xxhash.xxh3_64_intdigest(view[start:end], digest)
        yield end, digest
        start, end = end, end + max(SHORTEST_PREFIX_BYTES, end // 8)


def candidates(engines: Iterable[EngineInstance], excluded: Collection[EngineInstance]) -> list[EngineInstance]:
    """The healthy ones. Failing that, a closed one may have just come back, and trying it costs little."""
    allowed = [engine for engine in engines if engine not in excluded]
    return [e for e in allowed if e.health is Health.UP] or [e for e in allowed if e.health is Health.CLOSED]


def choose_prefill(engines: Sequence[EngineInstance], prompt: bytes) -> tuple[EngineInstance, int]:
    """The engine that should finish this prompt first, and the tokens that it will have to compute."""
    prefixes = list(prefixes_of(prompt))
    work = {engine: (len(prompt) - engine.known_bytes(prefixes)) // BYTES_PER_TOKEN + 1 for engine in engines}
    chosen = min(engines, key=lambda engine: (engine.load + work[engine], engine.last_turn))
    chosen.last_turn = next(_turns)
    chosen.remember(prefixes)
    return chosen, work[chosen]


def choose_decode(engines: Sequence[EngineInstance]) -> EngineInstance:
    chosen = min(engines, key=lambda engine: (engine.load, engine.last_turn))
    chosen.last_turn = next(_turns)
    return chosen
