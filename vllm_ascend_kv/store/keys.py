"""A block's key names everything that its KV depends on. Pool keys contain it, so it must never change."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_ascend_kv.identity.prompts import Media
from vllm_ascend_kv.store.policies import HitPolicy

DIGEST_BYTES = 16
_NO_MEDIA = b"[]"


class BlockKey(NamedTuple):
    """Names one block of one cache group. Each digest covers the request's scope and its tokens up to a page's end.

    A page is the tokens that one of the pool's objects holds. Most blocks are one page, and a state has only its last.
    """

    group: int
    digests: bytes

    @property
    def pages(self) -> list[bytes]:
        return [self.digests[first : first + DIGEST_BYTES] for first in range(0, len(self.digests), DIGEST_BYTES)]


def in_model_order(name: str) -> list[str]:
    """A sort key for layer names that puts layer 2 before layer 10."""
    return [part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def canonical(value: object) -> bytes:
    """JSON in the one spelling that the stored format hashes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


class PrefixKeys:
    """The keys of one request's full blocks in one cache group, by position. Blocks that no hit needs have none.

    A draft layer's KV depends on the next `lookahead` tokens as well, so a block has a key only once they are known.
    """

    def __init__(
        self, group: int, policy: HitPolicy, page_size: int, lookahead: int, scope: object, media: Sequence[Media] = ()
    ) -> None:
        self.keys: dict[int, BlockKey] = {}
        self.num_blocks = 0
        self._group, self._policy, self._page_size, self._lookahead = group, policy, page_size, lookahead
        self._media = deque(sorted(media))
        self._hash = hashlib.sha256(hashlib.sha256(canonical(scope)).digest())

    def extend(self, tokens: Sequence[int]) -> None:
        """Add the keys of newly full blocks. `tokens` are all of the request's, and only ever grow."""
        group = self._policy.group
        blocks = range(self.num_blocks, (len(tokens) - self._lookahead) // group.block_size)
        if not blocks:
            return
        self.num_blocks, per_block = blocks.stop, group.block_size // self._page_size
        pages = range(blocks.start * per_block, blocks.stop * per_block)
        own_pages = range(per_block - 1 if group.recurrent else 0, per_block)
        keyed = {block: [block * per_block + page for page in own_pages] for block in self._policy.useful(blocks)}
        digests = self._hash_pages(tokens, pages, {page for each in keyed.values() for page in each})
        for block, each in keyed.items():
            self.keys[block] = BlockKey(self._group, b"".join(digests[page] for page in each))

    def _hash_pages(self, tokens: Sequence[int], pages: range, wanted: set[int]) -> dict[int, bytes]:
        """Add the pages to the running hash, and return its value after each of the `wanted` ones.

        The others are hashed many at a time, since a page may have as few as two tokens.
        """
        size, lookahead = self._page_size, self._lookahead
        if not pages.start:
            self._hash.update(np.asarray(tokens[:lookahead], "<i8").tobytes())
        stop = pages.stop * size + lookahead
        rows = np.asarray(tokens[pages.start * size + lookahead : stop], "<i8").view(np.uint8).reshape(len(pages), -1)
        text = np.hstack([rows, np.tile(np.frombuffer(_NO_MEDIA, np.uint8), (len(pages), 1))]).ravel().data
        media: dict[int, list[Media]] = {}
        while self._media and self._media[0].offset < stop:
            item = self._media.popleft()
            media.setdefault(max(0, item.offset - lookahead) // size, []).append(item)
        digests, hashed = {}, 0
        for page in sorted({*wanted, *media, pages[-1]}):
            end = (page - pages.start + 1) * len(text) // len(pages)
            self._hash.update(text[hashed : end - len(_NO_MEDIA)])
            self._hash.update(canonical(media[page]) if page in media else _NO_MEDIA)
            digests[page], hashed = self._hash.digest()[:DIGEST_BYTES], end
        return digests
