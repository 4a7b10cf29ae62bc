"""A block's key names everything that its KV depends on. Pool keys contain it, so it must never change."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_ascend_kv.identity.prompts import Media

DIGEST_BYTES = 16


class BlockKey(NamedTuple):
    """Names one block of one cache group. The digest covers the request's scope and its tokens up to there."""

    group: int
    digest: bytes


def canonical(value: object) -> bytes:
    """JSON in the one spelling that the stored format hashes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


class PrefixKeys:
    """The keys of one request's full blocks in one cache group.

    A draft layer's KV depends on the next `lookahead` tokens as well, so a block has a key only once they are known.
    """

    def __init__(self, group: int, block_size: int, lookahead: int, scope: object, media: Sequence[Media] = ()) -> None:
        self.keys: list[BlockKey] = []
        self._group, self._block_size, self._lookahead = group, block_size, lookahead
        self._media = sorted(media, reverse=True)
        self._hash = hashlib.sha256(hashlib.sha256(canonical(scope)).digest())
        self._hashed_tokens = 0

    def extend(self, tokens: Sequence[int]) -> None:
        """Add the keys of newly full blocks. `tokens` are all of the request's, and only ever grow."""
        ends = range((len(self.keys) + 1) * self._block_size + self._lookahead, len(tokens) + 1, self._block_size)
        if not ends:
            return
        first = self._hashed_tokens
        new = np.asarray(tokens[first : ends[-1]], "<i8")
        for end in ends:
            media = []
            while self._media and self._media[-1].offset < end:
                media.append(self._media.pop())
            self._hash.update(
                new[self._hashed_tokens - first : end - first].tobytes() + (canonical(media) if media else b"[]")
            )
            self._hashed_tokens = end
            self.keys.append(BlockKey(self._group, self._hash.digest()[:DIGEST_BYTES]))
