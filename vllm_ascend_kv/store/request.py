"""What the store remembers about one request, and which of its blocks a hit needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from vllm_ascend_kv.identity.prompts import PromptRequest, media_of, scope_of
from vllm_ascend_kv.store.index import Entry
from vllm_ascend_kv.store.keys import BlockKey, PrefixKeys
from vllm_ascend_kv.store.policies import HitPolicy, Progress
from vllm_ascend_kv.store.pool.lookup import Lookup


class EngineRequest(PromptRequest, Protocol):
    """vLLM's `Request`, with the two fields of its progress that the store's scheduler reads."""

    @property
    def num_computed_tokens(self) -> int: ...
    @property
    def num_preemptions(self) -> int: ...


class EngineBlock(Protocol):
    """vLLM's `KVCacheBlock`."""

    @property
    def block_id(self) -> int: ...


@dataclass(frozen=True)
class HitRules:
    """What decides the keys and the hits of all an engine's requests. The lists go by cache group."""

    policies: Sequence[HitPolicy]
    page_sizes: Sequence[int]
    lookahead: int = 0  # How many later tokens a draft layer's KV depends on.
    loadable: Callable[[int], int] = int  # How many tokens of a hit may be loaded; by default, all.


class StoreRequest:
    """The store's record of one of vLLM's requests. For the scheduler's thread only.

    1. Looking up: `lookup` searches the pool for the blocks that neither vLLM's prefix cache nor the host tier has.
    2. Fetching: `held` keeps the hit's entries, and the request waits while `awaited` is filling.
    3. Loading: vLLM has allocated blocks. A load job takes over the entries, and `held` is released.
    4. Running: `tables` is set, and each step saves the blocks that it fills.
    5. Preempted: `tables` is None again, `held` keeps what the host tier has of the request, and it returns to 1.

    A request that misses goes straight to 4. Once it has ended, only its unfinished `saves` refer to the record.
    """

    def __init__(self, request: EngineRequest, rules: HitRules) -> None:
        self.request, self.rules = request, rules
        self.scope = scope_of(request)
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
        self.needs_replay = False  # Whether that match leaves out the windows under bounded replay. A swap has them.
        self.fetched_from: int | None = None  # The first token that comes from the pool.
        self.held: list[Entry] = []  # Fetched for it, or kept since its preemption.
        self.awaited: Entry | None = None  # An entry of its hit that was still filling at the latest match.

        # While it runs.
        # vLLM's own lists, in which a block that the request has given back turns into the null block.
        self.tables: Sequence[Sequence[EngineBlock]] | None = None
        self.progress = Progress()  # It outlives a preemption.
        self.saved = [0] * len(rules.policies)  # For each cache group, the position of the next block to save.

    @cached_property
    def _prefixes(self) -> list[PrefixKeys]:
        scope, rules = self.scope, self.rules
        if self.has_first_release_keys and scope.first_release:
            scope = scope.first_release
        seed = ["", scope.adapter, scope.salt, rules.lookahead]  # Part of the stored format: see docs/store.md.
        media = media_of(self.request, scope)
        groups = enumerate(zip(rules.policies, rules.page_sizes, strict=True))
        return [PrefixKeys(index, *group, rules.lookahead, seed, media) for index, group in groups]

    def keys(self, group: int) -> dict[int, BlockKey]:
        """By position, in rising order."""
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

    def wanted(self) -> Iterator[list[BlockKey]]:
        """For each group, the blocks that some hit beyond the local one could need."""
        for index, policy in enumerate(self.rules.policies):
            first = self.local // policy.group.block_size
            yield [key for position, key in self.keys(index).items() if position >= first]

    def needed(self, tokens: int) -> Iterator[tuple[int, BlockKey]]:
        """The blocks that take the request from its local hit to `tokens`, by group and then by position."""
        for index, policy in enumerate(self.rules.policies):
            keys = self.keys(index)
            for position in policy.needed(self.local, tokens, self.request.num_tokens):
                yield position, keys[position]

    def longest_hit(self, has: Callable[[BlockKey], object], limit: int | None = None) -> int:
        """The most tokens, counting the local hit, for which `has` is true of every needed block.

        A hit ends by `limit`, and never includes the request's last token, which vLLM must compute.
        """
        length, rules = self.request.num_tokens, self.rules
        end = min(length - rules.lookahead, length if limit is None else limit)
        others = []
        for index, policy in enumerate(rules.policies):
            keys, size = self.keys(index), policy.group.block_size
            if policy.is_chain:  # Its first gap ends every hit, so it need not be checked for each boundary.
                gaps = (at * size for at in range(self.local // size, end // size) if not has(keys[at]))
                end = next(gaps, end)
            else:
                others.append((policy, keys))

        def is_complete(policy: HitPolicy, keys: dict[int, BlockKey], tokens: int) -> bool:
            return policy.can_resume(tokens) and all(has(keys[at]) for at in policy.needed(self.local, tokens, length))

        alignment = rules.policies[0].alignment
        for boundary in range(end - end % alignment, self.local, -alignment):
            tokens = rules.loadable(min(boundary, length - 1))
            if all(is_complete(policy, keys, tokens) for policy, keys in others):
                return tokens
        return self.local
