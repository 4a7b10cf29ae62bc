"""Every connector name that this package answers to, and which configurations select our connectors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_ascend_kv.options import old_options
from vllm_ascend_kv.options.old_options import OldOptions

PACKAGE = "vllm_ascend_kv"
TAKE_OVER = "ASCEND_KV_TAKE_OVER"
LAYERWISE, PULL, STORE = "AscendKVLayerwiseConnector", "AscendKVPullConnector", "AscendKVStoreConnector"
# vllm-ascend's guides give paths such as vllm_ascend.distributed.mooncake_connector, of which many no longer exist.
VLLM_ASCEND_MODULE = re.compile(r"vllm_ascend\.[\w.]*connector\w*")


@dataclass(frozen=True)
class ConnectorName:
    """What one value of `kv_connector` means."""

    connector: str  # The name of the class of ours that it selects.
    old_options: OldOptions
    owner: Literal["this package", "vllm-ascend", "vLLM"] = "vllm-ascend"  # Who registers the name with vLLM.
    needs_module_path: bool = False  # The name selects ours only together with a `kv_connector_module_path`.
    obeys_use_layerwise: bool = False  # The option `use_layerwise` chooses between pull and layerwise.
    asks_for_hnd: bool = False  # As vllm-ascend's connector of that name does, for any cache but MLA's.
    defaults: Mapping[str, Any] = field(default_factory=dict)


def _offload(defaults: Mapping[str, Any], **fields: Any) -> ConnectorName:
    return ConnectorName(STORE, old_options.OFFLOAD, defaults=defaults, **fields)


_V2 = ConnectorName(PULL, old_options.HANDOFF, obeys_use_layerwise=True, asks_for_hnd=True)
_RECOMPUTE = {"cpu_bytes_to_use": "8GiB", "enable_offload_prefix_caching": False}
_PREEMPT = {"offload_host_memory_ratio": 1, "enable_offload_prefix_caching": False}
_SIMPLE = {"cpu_bytes_to_use": "8GiB"}

NAMES = {
    LAYERWISE: ConnectorName(LAYERWISE, old_options.HANDOFF, "this package"),
    PULL: ConnectorName(PULL, old_options.HANDOFF, "this package"),
    STORE: ConnectorName(STORE, old_options.STORE, "this package"),
    # vllm-ascend no longer registers this name, so this package does.
    "LLMDataDistCMgrConnector": ConnectorName(
        PULL, old_options.HANDOFF, "this package", defaults={"transport": "datadist"}
    ),
    "MooncakeLayerwiseConnector": ConnectorName(LAYERWISE, old_options.HANDOFF),
    "MooncakePushConnector": ConnectorName(LAYERWISE, old_options.HANDOFF, asks_for_hnd=True),
    "MooncakeConnectorV1": ConnectorName(PULL, old_options.HANDOFF),
    "MooncakeHybridConnector": ConnectorName(PULL, old_options.HANDOFF),
    "MooncakePullConnector": ConnectorName(PULL, old_options.HANDOFF, asks_for_hnd=True),
    "MooncakeConnectorV2": _V2,
    "MooncakeSFACompatibleConnector": _V2,
    # Alone, this name is vLLM's connector for GPUs. With a module path into vllm-ascend it means MooncakeConnectorV1.
    "MooncakeConnector": ConnectorName(PULL, old_options.HANDOFF, "vLLM", needs_module_path=True),
    "AscendStoreConnector": ConnectorName(STORE, old_options.STORE),
    "MooncakeConnectorStoreV1": ConnectorName(STORE, old_options.STORE),
    "RecomputeCPUOffloadConnector": _offload(_RECOMPUTE),
    "RecomputeCPUOffloadConnectorV1": _offload(_RECOMPUTE, needs_module_path=True),
    "PreemptOffloadConnector": _offload(_PREEMPT),
    "PreemptOffloadConnectorV1": _offload(_PREEMPT, needs_module_path=True),
    "SimpleCPUOffloadConnector": _offload(_SIMPLE, owner="vLLM"),
    "AscendSimpleCPUOffloadConnector": _offload(_SIMPLE, needs_module_path=True),
    "OffloadingConnector": _offload({}, owner="vLLM"),
    "AscendOffloadingConnector": _offload({}),
}


def _without_counterpart(job: str, nearest: str) -> str:
    return (
        f'{job}, which {PACKAGE} does not do. Remove "kv_connector_module_path" to keep vllm-ascend\'s connector, '
        f"or use {nearest} on both engines to move KV from device to device"
    )


# Names that are refused with this package as `kv_connector_module_path`. The error is the name, then this text.
REFUSED = {
    "MooncakeD2RHConnectorV1": _without_counterpart("stages KV in the decode engine's host memory", PULL),
    "SfaRemoteD2HConnector": _without_counterpart("keeps a sparse MLA cache in host memory", LAYERWISE),
    "LayerwisePoolConnector": _without_counterpart("hands KV off through memcache", LAYERWISE),
    "MultiConnector": 'only holds other connectors. Move "kv_connector_module_path" into each of them',
}


def registered(has_vllm_ascend: bool) -> list[str]:
    """The names that this package puts in vLLM's registry. vllm-ascend's plugin fails if one of its own is taken."""
    owners = ("this package",) if has_vllm_ascend else ("this package", "vllm-ascend")
    return [name for name, entry in NAMES.items() if entry.owner in owners and not entry.needs_module_path]


def counterpart(name: str, options: Mapping[str, Any]) -> str:
    """Which of our connectors a configuration of this name behaves as."""
    is_layerwise = NAMES[name].obeys_use_layerwise and not old_options.is_off(options.get("use_layerwise"))
    return LAYERWISE if is_layerwise else NAMES[name].connector


def other_back_end(name: str, options: Mapping[str, Any]) -> str | None:
    """The option, if any, by which a configuration asks for a back end other than Mooncake or host memory."""
    rules = NAMES[name].old_options.refused
    asked = (key for key, rule in rules.items() if key in options and not rule.allows(options[key]))
    return next((key for key in asked if rules[key].names_back_end), None)


def is_taken_over(name: str, module: str | None, options: Mapping[str, Any]) -> bool:
    """Whether ASCEND_KV_TAKE_OVER gives this configuration to our connectors."""
    if name not in NAMES or other_back_end(name, options):
        return False
    return bool(VLLM_ASCEND_MODULE.fullmatch(module)) if module else not NAMES[name].needs_module_path


def advice(name: str, module: str | None, options: Mapping[str, Any]) -> str:
    """For a configuration that selects another package's connector: how to get ours, or why there is none."""
    if name not in NAMES:
        return f"{PACKAGE} has no counterpart of it."
    if key := other_back_end(name, options):
        return f"{PACKAGE} does not replace it with this {key!r}."
    by_path = f'set "kv_connector_module_path": "{PACKAGE}"'
    by_variable = f", or {TAKE_OVER}=1 for every connector" if is_taken_over(name, module, options) else ""
    return f"To run {counterpart(name, options)} instead, {by_path}{by_variable}."
