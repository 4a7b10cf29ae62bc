"""What the store remembers about one request, and which of its blocks a hit needs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import lcm
from typing import Any

from vllm_ascend_kv.identity.prompts import media_of, scope_of
from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.store.index import Entry
from vllm_ascend_kv.store.keys import BlockKey, PrefixKeys
from vllm_ascend_kv.store.pool.lookup import Lookup


class StoreRequest:
    """One request, from its first lookup to its end."""

    def __init__(
        self, request: Any, groups: Sequence[CacheGroup], lookahead: int, loadable: Callable[[int], int] = int
    ) -> None:
        self._loadable = loadable
        self.request, self._groups, self.lookahead, self.scope = request, groups, lookahead, scope_of(request)
        # Keys cover neither embeddings nor a streaming session's rewriting of its tokens.
        self.has_keys = request.prompt_embeds is None and not request.resumable
        self.has_keys &= not self.scope.shifts_positions and not self.scope.is_outdated
        self.has_first_release_keys = self.tried_first_release_keys = False
        self.saves = 0  # Jobs that read its blocks.

        # While it waits.
        self.local = 0  # The tokens that vLLM's own prefix cache has.
        self.lookup: Lookup | None = None
        self.asked_pool = False
        self.loads_async = True  # As the latest match told vLLM.
        self.fetched_from: int | None = None  # The first token that comes from the pool.
        self.held: list[Entry] = []  # Fetched for it, or kept since its preemption.
        self.awaited: Entry | None = None

        # While it runs.
        self.tables: list[list[int]] | None = None
        self.start = self.stop = 0  # Of its latest step; `stop` outlives a preemption.
        self.saved = [0] * len(groups)  # In blocks.

    @cached_property
    def _prefixes(self) -> list[PrefixKeys]:
        named = (self.has_first_release_keys and self.scope.first_release) or self.scope
        scope, media = ["", named.adapter, named.salt, self.lookahead], media_of(self.request, named)
        return [PrefixKeys(i, group.block_size, self.lookahead, scope, media) for i, group in enumerate(self._groups)]

    def keys(self, group: int) -> list[BlockKey]:
        self._prefixes[group].extend(self.request.all_token_ids)
        return self._prefixes[group].keys

    def try_other_keys(self, hit: int) -> bool:
        """If the `hit` ends before the first release's keys differ, turn to those; and if theirs does too, back."""
        if not self.scope.first_release or (self.tried_first_release_keys and not self.has_first_release_keys):
            return False
        differ_from = 0 if self.scope.adapter else min(media_of(self.request, self.scope)).offset
        if hit > max(self.local, differ_from):
            return False
        self.has_first_release_keys, self.tried_first_release_keys = not self.has_first_release_keys, True
        self.asked_pool = not self.has_first_release_keys
        self.__dict__.pop("_prefixes", None)
        return True

    def needed(self, tokens: int) -> Iterator[tuple[int, BlockKey]]:
        """The blocks that take the request from its local hit to `tokens`, by group and then by position."""
        for index, group in enumerate(self._groups):
            keys, needed = self.keys(index), group.needed_blocks(tokens)
            for position in range(max(needed.start, self.local // group.block_size), needed.stop):
                yield position, keys[position]

    def longest_hit(self, has: Callable[[BlockKey], object], limit: int | None = None) -> int:
        """The most tokens, counting the local hit, for which `has` every needed block. The last token is left."""
        keys = [self.keys(index) for index in range(len(self._groups))]
        end = self.request.num_tokens if limit is None else limit
        for group, group_keys in zip(self._groups, keys, strict=True):
            blocks = len(group_keys)
            if group.reach is None:
                gaps = (i for i in range(self.local // group.block_size, blocks) if not has(group_keys[i]))
                blocks = next(gaps, blocks)
            end = min(end, blocks * group.block_size)

        def has_window(group: CacheGroup, group_keys: list[BlockKey], tokens: int) -> bool:
            needed = group.needed_blocks(tokens)
            return all(map(has, group_keys[max(needed.start, self.local // group.block_size) : needed.stop]))

        alignment = lcm(*(group.block_size for group in self._groups))
        windows = [pair for pair in zip(self._groups, keys, strict=True) if pair[0].reach is not None]
        for boundary in range(end - end % alignment, self.local, -alignment):
            tokens = self._loadable(min(boundary, self.request.num_tokens - 1))
            if all(has_window(group, group_keys, tokens) for group, group_keys in windows):
                return tokens
        return self.local
