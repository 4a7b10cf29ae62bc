"""Tells cache-aware routers what the host tier holds, under vLLM's own block hashes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.store.index import Entry

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request


MEDIUM = "CPU"


class KVEvents:
    """Turns changes of the host tier's index into vLLM's KV events. For the scheduler's thread only.

    An entry's `label` is its next event: `BlockStored` from `describe` until `filled`, then `BlockRemoved` until
    `evicted`.
    """

    def __init__(self, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> None:
        self._enabled = bool(vllm_config.kv_events_config and vllm_config.kv_events_config.enable_kv_cache_events)
        if self._enabled:
            _, self._hashed_tokens = kv_cache_utils.resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)
        self._events: list[KVCacheEvent] = []

    def describe(self, entry: Entry, request: Request, start: int, stop: int) -> None:
        """The new `entry` is for these tokens of `request`."""
        if not self._enabled or stop // self._hashed_tokens > len(request.block_hashes):
            return

        def hash_until(token: int) -> bytes | int:
            return kv_cache_utils.maybe_convert_block_hash(request.block_hashes[token // self._hashed_tokens - 1])

        lora = request.lora_request
        entry.label = BlockStored(
            block_hashes=[hash_until(stop)],
            parent_block_hash=hash_until(start) if start else None,
            token_ids=list(request.all_token_ids[start:stop]),
            block_size=stop - start,
            lora_id=lora.adapter_id if lora else None,
            medium=MEDIUM,
            lora_name=lora.name if lora else None,
            extra_keys=compat.event_extra_keys(request, start, stop),
            group_idx=entry.key.group,
        )

    def filled(self, entry: Entry) -> None:
        if entry.label:
            self._events.append(entry.label)
            entry.label = BlockRemoved(entry.label.block_hashes, MEDIUM, entry.key.group)

    def evicted(self, entry: Entry) -> None:
        if isinstance(entry.label, BlockRemoved):
            self._events.append(entry.label)
        entry.label = None

    def take(self) -> list[KVCacheEvent]:
        events, self._events = self._events, []
        return events
