"""Chooses among the engines that could serve a request: P by its work, D by the conversation and its open sequences."""

import itertools
from collections.abc import Callable, Sequence

import xxhash

from vllm_ascend_kv.proxy.engines import EngineInstance
from vllm_ascend_kv.proxy.prefixes import Prefix, Prompt

# A conversation's D may have this many times the open sequences of the least loaded D, and this many more.
MAX_LOAD_RATIO = 1.25
MAX_LOAD_EXCESS = 2

_turns = itertools.count(1)


def preferring(engines: list[EngineInstance], *wishes: Callable[[EngineInstance], object]) -> list[EngineInstance]:
    """Narrows the engines down by each wish in turn, but skips a wish that would leave none."""
    for wish in wishes:
        if len(engines) > 1:
            engines = [engine for engine in engines if wish(engine)] or engines
    return engines


def choose_prefill(engines: Sequence[EngineInstance], prompt: Prompt) -> tuple[EngineInstance, int]:
    """The engine that should finish this prompt first, and the tokens that it will have to compute."""
    work = {engine: prompt.tokens_after(engine.prompts.known_bytes(prompt)) for engine in engines}
    chosen = min(engines, key=lambda engine: (engine.load + work[engine], engine.last_turn))
    chosen.last_turn = next(_turns)
    chosen.prompts.add(prompt)
    return chosen, work[chosen]


def choose_decode(engines: Sequence[EngineInstance], prompt: Prompt, conversation: Prefix | None) -> EngineInstance:
    """Of the engines that are not overloaded, the one that has most of the conversation, or else its home.

    The home comes from rendezvous hashing, so proxies agree on it, and few homes move when the fleet changes.
    """
    chosen = min(engines, key=lambda engine: (engine.load, engine.last_turn))
    if conversation and len(engines) > 1:

        def claim(engine: EngineInstance) -> tuple[int, int]:
            known = engine.prompts.known_bytes(prompt)
            lot = xxhash.xxh3_64_intdigest(engine.address.encode(), conversation.digest)
            return known if known >= conversation.length else 0, lot

        bound = chosen.load * MAX_LOAD_RATIO + MAX_LOAD_EXCESS
        chosen = max((engine for engine in engines if engine.load <= bound), key=claim)
    chosen.last_turn = next(_turns)
    return chosen
