"""vllm-ascend's KVPP, under which the ranks of an MLA engine deal its layers out instead of each keeping them all.

Every rank still registers every layer, but those that it does not own are scratch buffers that other layers reuse.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.options.old_options import is_off

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def is_on(vllm_config: VllmConfig) -> bool:
    return not is_off((vllm_config.additional_config or {}).get("enable_kvpp"))


def layers_of_other_ranks(vllm_config: VllmConfig, names: Iterable[str]) -> set[str]:
    """Those of this pipeline stage's layers that this rank does not keep. A draft's have no owner: all keep them."""
    if not is_on(vllm_config):
        return set()
    parallel = vllm_config.parallel_config
    rank = parallel.rank % (parallel.tensor_parallel_size * parallel.prefill_context_parallel_size)
    return {name for name, owner in compat.kvpp_owners(vllm_config, names).items() if owner != rank}
