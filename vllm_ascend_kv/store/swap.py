"""Keeps all the KV of a preempted request in the host tier, so that it resumes without a prefill.

1. vllm-ascend's recompute scheduler names a victim. Each of its blocks that the tier lacks gets a slot.
2. The workers copy those blocks as that step begins, before anything can overwrite them.
3. When the request returns, its slots are loaded into its new blocks, and released.
"""

import os
from dataclasses import dataclass

from vllm_ascend_kv.identity.prompts import PromptRequest
from vllm_ascend_kv.memory.layout import NULL_BLOCK
from vllm_ascend_kv.store.index import Entry
from vllm_ascend_kv.store.jobs import CopyJob, DeviceBlock
from vllm_ascend_kv.store.keys import DIGEST_BYTES, BlockKey
from vllm_ascend_kv.store.request import StoreRequest
from vllm_ascend_kv.store.tier import HostTierState


@dataclass
class _SwappedOut:
    """One victim's KV."""

    tokens: int  # As vLLM counted them, which includes the drafts of a step that was still running.
    entries: dict[tuple[int, int], Entry]  # By cache group and position in its block table.
    is_copied: bool = False  # Every worker has reported its copy.


class SwapSpace:
    """The victims whose KV is in the host tier. For the scheduler's thread only."""

    def __init__(self, tier: HostTierState) -> None:
        self._tier = tier
        self._victims: dict[str, _SwappedOut] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._victims

    def swap_out(self, store_request: StoreRequest, tables: tuple[list[int], ...], tokens: int) -> bool:
        """Keep the KV of the first `tokens` tokens. Return False, and keep none, if the tier has no room for all."""
        index = self._tier.index
        entries: dict[tuple[int, int], Entry] = {}
        lacking: list[tuple[int, int]] = []
        for number, (group, table) in enumerate(zip(self._tier.groups, tables, strict=True)):
            # A snapshot in the tier is of the block's end, and the victim's state may be of an earlier token.
            keys = store_request.keys(number) if store_request.has_keys and not group.recurrent else {}
            needed = group.needed_blocks(tokens)
            # A window may turn out to end earlier, when drafts are rejected, so whatever vLLM still holds is kept.
            for position in range(needed.start if group.recurrent else 0, min(needed.stop, len(table))):
                if position in keys and (entry := index.get(keys[position])) and not entry.filling:
                    entries[number, position] = entry
                elif table[position] != NULL_BLOCK:
                    lacking.append((number, position))
        index.hold_again(list(entries.values()))
        if len(lacking) > index.capacity - index.num_held:
            index.release(list(entries.values()))
            return False
        moves = []
        for number, position in lacking:
            if (entry := index.hold(BlockKey(number, os.urandom(DIGEST_BYTES)))) is None:
                break
            index.forget(entry)  # No other request can use it, so its slot is free as soon as it is released.
            entries[number, position] = entry
            moves.append(DeviceBlock(number, tables[number][position], entry.slot))
        if len(moves) < len(lacking):
            index.release(list(entries.values()))
            return False
        victim = self._victims[store_request.request.request_id] = _SwappedOut(tokens, entries)
        job = self._tier.jobs.open(list(entries.values()), lambda _: setattr(victim, "is_copied", True))
        self._tier.step.swap_outs.append(CopyJob(job, moves))
        return True

    def is_arriving(self, request_id: str) -> bool:
        """Whether a rank could load the request's slots before another rank has written them."""
        return self._tier.is_shared and request_id in self._victims and not self._victims[request_id].is_copied

    def restorable(self, request: PromptRequest, local_hit: int) -> int | None:
        """How many tokens the request has once it is swapped in, or None if it cannot be."""
        if (victim := self._victims.get(request.request_id)) is None:
            return None
        tokens = min(victim.tokens, request.num_tokens - 1)
        if tokens != victim.tokens and any(group.recurrent for group in self._tier.groups):
            return None  # Recurrent state cannot step back to an earlier token.
        return tokens if all(place in victim.entries for place in self._places(local_hit, tokens)) else None

    def entries(self, request: PromptRequest, local_hit: int, tokens: int) -> list[tuple[int, Entry]]:
        """What to load, each with its position in its group's block table."""
        entries = self._victims[request.request_id].entries
        return [(position, entries[group, position]) for group, position in self._places(local_hit, tokens)]

    def _places(self, local_hit: int, tokens: int) -> list[tuple[int, int]]:
        return [
            (number, position)
            for number, group in enumerate(self._tier.groups)
            for position in group.needed_blocks(tokens)
            if group.replayed or position >= local_hit // group.block_size
        ]

    def release(self, request_id: str) -> None:
        if victim := self._victims.pop(request_id, None):
            self._tier.index.release(list(victim.entries.values()))
