"""What the store remembers about one request, and which of its blocks a hit needs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import lcm
from typing import Protocol

from vllm_ascend_kv.identity.prompts import PromptRequest, media_of, scope_of
from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.store.index import Entry
from vllm_ascend_kv.store.keys import BlockKey, PrefixKeys
from vllm_ascend_kv.store.pool.lookup import Lookup


class EngineRequest(PromptRequest, Protocol):
    """vLLM's `Request`, with the two fields of its progress that the store's scheduler reads."""

    @property
    def num_computed_tokens(self) -> int: ...
    @property
    def num_preemptions(self) -> int: ...


class StoreRequest:
    """The store's record of one of vLLM's requests. For the scheduler's thread only.

    1. Looking up: `lookup` searches the pool for the blocks that neither vLLM's prefix cache nor the host tier has.
    2. Fetching: `held` keeps the hit's entries, and the request waits while `awaited` is filling.
    3. Loading: vLLM has allocated blocks. A load job takes over the entries, and `held` is released.
    4. Running: `tables` is set, and each step saves the blocks that it fills.
    5. Preempted: `tables` is None again, `held` keeps what the host tier has of the request, and it returns to 1.

    A request that misses goes straight to 4. Once it has ended, only its unfinished `saves` refer to the record.
    """

    def __init__(
        self,
        request: EngineRequest,
        groups: Sequence[CacheGroup],
        lookahead: int,
        loadable: Callable[[int], int] = int,
    ) -> None:
        """`loadable` says how many tokens of a hit may be loaded; by default, all."""
        self.request = request
        self.scope = scope_of(request)
        self.lookahead = lookahead
        self._groups = groups
        self._loadable = loadable
        # Without keys a request bypasses the store. Keys cover neither prompt embeddings nor a streaming session's
        # rewriting of its tokens.
        self.has_keys = request.prompt_embeds is None and not request.resumable
        self.has_keys &= not self.scope.shifts_positions and not self.scope.is_outdated
        # This package's first release named adapters and media differently, and a pool may still hold its keys.
        self.has_first_release_keys = self.tried_first_release_keys = False
        self.saves = 0  # Open save jobs, which read its device blocks.

        # While it waits.
        self.local = 0  # The tokens that vLLM's own prefix cache has.
        self.lookup: Lookup | None = None
        self.asked_pool = False
        self.loads_async = True  # Whether its load runs between steps, as the latest match told vLLM.
        self.fetched_from: int | None = None  # The first token that comes from the pool.
        self.held: list[Entry] = []  # Fetched for it, or kept since its preemption.
        self.awaited: Entry | None = None  # An entry of its hit that was still filling at the latest match.

        # While it runs.
        self.tables: list[list[int]] | None = None  # Its block table in each cache group.
        self.start = self.stop = 0  # The tokens that its latest step computes. `stop` outlives a preemption.
        self.saved = [0] * len(groups)  # For each cache group, the position of the next block to save.

    @cached_property
    def _prefixes(self) -> list[PrefixKeys]:
        scope = self.scope
        if self.has_first_release_keys and scope.first_release:
            scope = scope.first_release
        seed = ["", scope.adapter, scope.salt, self.lookahead]  # Part of the stored format: see docs/store.md.
        media = media_of(self.request, scope)
        return [PrefixKeys(i, group.block_size, self.lookahead, seed, media) for i, group in enumerate(self._groups)]

    def keys(self, group: int) -> list[BlockKey]:
        self._prefixes[group].extend(self.request.all_token_ids)
        return self._prefixes[group].keys

    def try_other_keys(self, hit: int) -> bool:
        """Switch between today's keys and the first release's after a miss, and return whether to match again.

        The two differ from the first media item on, or from the start with an adapter. If the `hit` gets no further
        than that or the local hit, the request tries the first release's keys. If those do no better, it goes back for
        good.
        """
        if not self.scope.first_release or (self.tried_first_release_keys and not self.has_first_release_keys):
            return False
        differ_from = 0 if self.scope.adapter else min(media_of(self.request, self.scope)).offset
        if hit > max(self.local, differ_from):
            return False
        self.has_first_release_keys, self.tried_first_release_keys = not self.has_first_release_keys, True
        self.asked_pool = not self.has_first_release_keys
        self.__dict__.pop("_prefixes", None)  # Clears the cached property.
        return True

    def needed(self, tokens: int) -> Iterator[tuple[int, BlockKey]]:
        """The blocks that take the request from its local hit to `tokens`, by group and then by position."""
        for index, group in enumerate(self._groups):
            keys, needed = self.keys(index), group.needed_blocks(tokens)
            for position in range(max(needed.start, self.local // group.block_size), needed.stop):
                yield position, keys[position]

    def longest_hit(self, has: Callable[[BlockKey], object], limit: int | None = None) -> int:
        """The most tokens, counting the local hit, for which `has` is true of every needed block.

        A hit ends by `limit`, and never includes the request's last token, which vLLM must compute.
        """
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
        windows = [(group, keys[index]) for index, group in enumerate(self._groups) if group.reach is not None]
        for boundary in range(end - end % alignment, self.local, -alignment):
            tokens = self._loadable(min(boundary, self.request.num_tokens - 1))
            if all(has_window(group, group_keys, tokens) for group, group_keys in windows):
                return tokens
        return self.local
