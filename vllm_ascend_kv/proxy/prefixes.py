"""Recognises prompts that begin alike. The proxy has no tokenizer, so it compares the bytes of the requests."""

import math
from collections import OrderedDict
from typing import NamedTuple, TypeVar

import xxhash

BYTES_PER_TOKEN = 4  # An estimate is enough to compare engines.
SHORTEST_PREFIX_BYTES = 256
REMEMBERED_PREFIXES = 65536
SHARED_AFTER = 4  # A prefix that prompts have continued in this many ways is no one conversation's.

T = TypeVar("T")


class Prefix(NamedTuple):
    """The first `length` bytes of a prompt."""

    length: int
    digest: int


class Prompt:
    """A prompt's bytes, and ever longer prefixes of them. The steps grow, so a huge prompt has only a few dozen."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = view = memoryview(data)
        self.prefixes: list[Prefix] = []
        length = digest = 0
        while (end := length + max(SHORTEST_PREFIX_BYTES, length // 8)) <= len(data):
            length, digest = end, xxhash.xxh3_64_intdigest(view[length:end], digest)
            self.prefixes.append(Prefix(length, digest))
        self.whole = self.extend(Prefix(length, digest), len(data))

    def extend(self, prefix: Prefix, length: int) -> Prefix:
        return Prefix(length, xxhash.xxh3_64_intdigest(self.data[prefix.length : length], prefix.digest))

    def tokens_after(self, length: int) -> int:
        return (len(self.data) - length) // BYTES_PER_TOKEN + 1


class _Sighting(NamedTuple):
    """The latest prompt that had some prefix."""

    whole: Prefix
    tokens_sent: int  # `SentPrompts._tokens_sent` before it came.


class SentPrompts:
    """The prompts that one engine has been sent lately, and so may have cached."""

    def __init__(self) -> None:
        self._sightings: OrderedDict[int, _Sighting] = OrderedDict()  # By the prefix's digest.
        self._tokens_sent = 0  # Those that were new to the engine, and so pushed others out of its cache.

    def known_bytes(self, prompt: Prompt, cache_tokens: float = math.inf) -> int:
        """How much of the prompt the engine should still have, if its cache holds `cache_tokens`."""
        for prefix in reversed(prompt.prefixes):
            seen = self._sightings.get(prefix.digest)
            if seen and self._tokens_sent - seen.tokens_sent < cache_tokens:
                # A further turn has all of the previous one, which may end far beyond a step.
                return seen.whole.length if prompt.extend(prefix, seen.whole.length) == seen.whole else prefix.length
        return 0

    def add(self, prompt: Prompt) -> None:
        sighting = _Sighting(prompt.whole, self._tokens_sent)
        self._tokens_sent += prompt.tokens_after(self.known_bytes(prompt))
        for prefix in reversed(prompt.prefixes):
            _remember(self._sightings, prefix.digest, sighting)

    def clear(self) -> None:
        self._sightings.clear()


class Conversations:
    """Names a prompt's conversation by its first prefix that goes beyond what many prompts share.

    Every proxy soon sees that a system prompt is shared, so all give a conversation the same name.
    """

    def __init__(self) -> None:
        self._continuations: OrderedDict[int, tuple[int, ...]] = OrderedDict()  # Digests, up to `SHARED_AFTER`.

    def name(self, prompt: Prompt) -> Prefix | None:
        """None if the prompt has too little of its own."""
        prefixes, shared = prompt.prefixes, 0
        for count, (prefix, longer) in enumerate(zip(prefixes, [*prefixes[1:], None], strict=False), 1):
            ways = self._continuations.get(prefix.digest, ())
            if len(ways) >= SHARED_AFTER:
                shared = count
            elif longer and longer.digest not in ways:
                ways += (longer.digest,)
            _remember(self._continuations, prefix.digest, ways)
        return prefixes[shared] if shared < len(prefixes) else None


def _remember(memory: OrderedDict[int, T], key: int, value: T) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > REMEMBERED_PREFIXES:
        memory.popitem(last=False)
