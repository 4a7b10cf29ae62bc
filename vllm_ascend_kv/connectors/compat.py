"""Every difference between the supported vLLM versions, found by feature and not by number."""

import copy
import os
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core import kv_cache_utils

from vllm_ascend_kv.memory.layout import CacheGroup, Unsupported

# Without it a load error is a list of blocks, which crashes the scheduler of a model with several cache groups.
CAN_FAIL_REQUESTS = hasattr(base, "KVConnectorTransferResults")
# Older schedulers ask the connector for statistics only in steps where a worker returned some.
STATS_NEED_A_WORKER = not CAN_FAIL_REQUESTS
# Older schedulers stop at the first request that does not fit, before they promote finished loads.
FAILED_ALLOCATION_BLOCKS_LOADS = not CAN_FAIL_REQUESTS
# Older schedulers lose track of a preempted request that ends while a connector makes it wait.
_LOSES_WAITING_REQUESTS = not CAN_FAIL_REQUESTS

# These are matched against class names, so that vllm-ascend's subclasses count and absent classes do no harm.
_UNSUPPORTED_KINDS = ("RSWA", "DFlash", "CircularBuffer", "KPoolTail", "Sink", "HiSparse", "Cross", "HiddenState")


class ScheduledRequest(NamedTuple):
    """With `admitted`, `blocks` is the whole table. Otherwise it is what this step appends, if anything."""

    request_id: str
    admitted: bool
    blocks: tuple[list[int], ...] | None
    start: int
    stop: int


class InFlight:
    """The steps whose output vLLM may not have yet. One of them can still end a request that has been preempted."""

    def __init__(self, vllm_config: Any) -> None:
        depth = vllm_config.max_concurrent_batches - 1 if _LOSES_WAITING_REQUESTS else 0
        self._steps: deque[dict[str, int]] = deque(maxlen=depth)

    def add(self, output: Any) -> None:
        self._steps.append(output.num_scheduled_tokens)

    def must_not_wait(self, request: Any) -> bool:
        return any(request.request_id in step for step in self._steps)


def is_a(thing: Any, name: str) -> bool:
    """Whether the name of a class of `thing`, or of `thing` if it is a class, contains `name`."""
    return any(name in cls.__name__ for cls in (thing if isinstance(thing, type) else type(thing)).__mro__)


def layer_specs(group: Any) -> dict[str, Any]:
    """vLLM's spec for each layer of a cache group."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    per_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: per_layer.get(name, group.kv_cache_spec) for name in group.layer_names}


def tokens_per_row(spec: Any) -> int:
    if not hasattr(spec, "tokens_per_state") and getattr(spec, "compress_ratio", 1) > 1:
        # vllm-ascend then counts blocks in rows, and vLLM in tokens.
        raise Unsupported("compressed KV caches (DeepSeek V4) need vLLM 0.35")
    ratio = getattr(spec, "tokens_per_state", 1)
    if ratio != int(ratio):
        raise Unsupported(f"a cache with {ratio} tokens for each entry is not supported")
    return max(1, int(ratio))


def head_major_pairs(cache_config: Any) -> bool:
    """Whether vllm-ascend lays K and V out as HND. Where vLLM lacks this setting, it ignores the variable too."""
    if not hasattr(cache_config, "kv_cache_layout"):
        return False
    return (cache_config.kv_cache_layout or os.getenv("VLLM_KV_CACHE_LAYOUT")) in ("HND", "LBHNC", "BLHNC")


def cache_groups(kv_cache_config: Any) -> list[CacheGroup]:
    return [_cache_group(group) for group in kv_cache_config.kv_cache_groups]


def _cache_group(group: Any) -> CacheGroup:
    specs = list(layer_specs(group).values())
    if hasattr(group, "manager_config"):
        kind, settings, block_size = group.manager_cls, group.manager_config.params, group.block_size
    else:
        # A pipeline stage may have no layer of this group.
        kind = settings = next(iter(getattr(group.kv_cache_spec, "kv_cache_specs", {}).values()), group.kv_cache_spec)
        block_size = group.kv_cache_spec.block_size
    for thing in (kind, *specs):
        if any(is_a(thing, name) for name in _UNSUPPORTED_KINDS):
            raise _unknown_kind(thing)
    for flag in ("host_resident", "prefix_replay_tokens", "store_on_host"):
        if any(getattr(thing, flag, False) for thing in (group, *specs)):
            raise Unsupported(f"KV caches with {flag} cannot move")
    for setting in ("indexer_cp_size", "sfa_dcp_replicated_indexer_size"):
        if (size := max((getattr(spec, setting, 1) for spec in specs), default=1)) > 1:
            raise Unsupported(f"context parallelism is not supported: {setting} is {size}")
    if not getattr(group, "enable_kv_transfer", True):
        raise Unsupported("this model has a KV cache group that opts out of transfers")
    if is_a(kind, "Mamba"):
        return CacheGroup(block_size, recurrent=True)
    if is_a(kind, "SlidingWindow"):
        return CacheGroup(block_size, reach=settings.sliding_window - 1 + getattr(settings, "extra_retained_tokens", 0))
    if is_a(kind, "ChunkedLocal"):
        return CacheGroup(block_size, reach=settings.attention_chunk_size)
    if is_a(kind, "FullAttention"):
        return CacheGroup(block_size)
    raise _unknown_kind(kind)


def _unknown_kind(thing: Any) -> Unsupported:
    return Unsupported(f"KV caches of the kind {getattr(thing, '__name__', type(thing).__name__)} cannot move")


def require_load_errors(groups: list[CacheGroup]) -> None:
    """Refuse a model whose failed loads this vLLM could not survive."""
    if len(groups) > 1 and not CAN_FAIL_REQUESTS:
        recurrent = any(group.recurrent for group in groups)
        raise Unsupported(
            "this vLLM crashes on a KV load error when a model has several cache groups; "
            + ("use vLLM 0.35" if recurrent else "pass --disable-hybrid-kv-cache-manager, or use vLLM 0.35")
        )


def restart_if_load_failed(request: Any, loaded_until: int) -> None:
    """Older schedulers resume at the first failed block, though a window or a state has no blocks before it."""
    if not CAN_FAIL_REQUESTS and request.num_computed_tokens < loaded_until:
        request.num_computed_tokens = 0


def event_extra_keys(request: Any, start: int, stop: int) -> list[Any]:
    keys = [kv_cache_utils.generate_block_hash_extra_keys(request, start, stop, 0)[0]]
    return getattr(kv_cache_utils, "to_event_extra_keys", list)(keys)


def transfer_results(received: set[str], failed: set[str]) -> Any:
    return base.KVConnectorTransferResults(set(), received, failed)


def registers_memory() -> Any:
    return base.KVCacheAccess.REGISTERS


def hit_sources(**tokens: int) -> dict[Any, int]:
    return {base.CacheHitSource(source): count for source, count in tokens.items() if count}


def scheduled_requests(output: Any) -> Iterator[ScheduledRequest]:
    """What a step computes. Tables come from here because `MultiConnector` may hide them from a child."""
    tokens, cached = output.num_scheduled_tokens, output.scheduled_cached_reqs
    for new in output.scheduled_new_reqs:
        start = new.num_computed_tokens
        yield ScheduledRequest(new.req_id, True, new.block_ids, start, start + tokens[new.req_id])
    resumed = getattr(cached, "resumed_req_ids", ())
    for request_id, blocks, start in zip(cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True):
        yield ScheduledRequest(request_id, request_id in resumed, blocks, start, start + tokens[request_id])


def ended_without_notice(output: Any) -> list[str]:
    """The victims that vllm-ascend's recompute scheduler ended in this step. In 0.23 it never forgets them."""
    return [victim.request_id for victim in getattr(output, "recomputed_reqs", None) or ()]


def skips_external_kv(request: Any) -> bool:
    """True for requests such as those with prompt log-probabilities, whose every token must be computed."""
    if hasattr(request, "skip_reading_external_kv"):
        return request.skip_reading_external_kv
    return request.skip_reading_prefix_cache


def draft_lookahead(vllm_config: Any) -> int:
    """How many later tokens a draft layer's KV depends on."""
    if hasattr(vllm_config, "num_hash_lookahead_tokens"):
        return max(vllm_config.num_hash_lookahead_tokens, vllm_config.num_prefill_lookahead_tokens)
    return int(vllm_config.speculative_config is not None and vllm_config.speculative_config.use_eagle())


def drop_last_prompt_token(request: Any) -> None:
    """Recurrent state cannot step back, so P stops one token early and D computes that token."""
    # Siblings can share these objects, so they are replaced and not changed.
    if request.prompt_token_ids is not None:
        request.prompt_token_ids = type(request.prompt_token_ids)(request.prompt_token_ids[:-1])
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:-1]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:-1]
    request._all_token_ids.pop()
    request.num_prompt_tokens -= 1
    request.block_hashes = []
    request.update_block_hashes()
    # A second step would advance the state that is on offer.
    request.max_tokens = 1
    if request.sampling_params is not None:
        request.sampling_params = copy.copy(request.sampling_params)
        request.sampling_params.min_tokens = 0


def ends_in_media(request: Any) -> bool:
    """Such a prompt cannot lose its last token: the model runner would index past its end."""
    ends = (item.mm_position.offset + item.mm_position.length for item in request.mm_features)
    return max(ends, default=0) >= request.num_prompt_tokens
