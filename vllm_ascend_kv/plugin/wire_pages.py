"""Under take-over, a MiniMax M3 prefill engine on A5 keeps its cache in the compact format that D has.

vllm-ascend gives such an engine an FP8 cache unasked, and a connector of its own that packs each page for D. vLLM
resolves the connector's class right after that, and before any worker has the configuration.
"""

from typing import Any

from vllm.config import VllmConfig

from vllm_ascend_kv.options import names
from vllm_ascend_kv.options.parsing import log_once
from vllm_ascend_kv.plugin.calls import arguments_of

_OPTION, _MODULE = "minimax_fp8_wire_pages", "vllm_ascend.models.minimax_m3.fp8_wire_connector"


def switch_off() -> None:
    """Acts on the configuration that vLLM is building, and not on the copies that a `MultiConnector` resolves.

    Beside a store that stays vllm-ascend's, the option stays on and is refused: that pool may hold FP8 pages under the
    keys that compact ones would get.
    """
    if (building := arguments_of(VllmConfig.__post_init__).get("self")) is None:
        return
    config = building.kv_transfer_config
    connectors = config.kv_connector_extra_config.get("connectors") or [vars(config)]
    match connectors:
        case [{"kv_connector_module_path": module, "kv_connector_extra_config": options}, *_] if module == _MODULE:
            if options.get(_OPTION) and all(map(_is_taken_over, connectors)):
                options[_OPTION] = 0
                log_once(f"{_OPTION} is set to 0: this engine prefills in the compact format that D keeps.")


def _is_taken_over(connector: dict[str, Any]) -> bool:
    module, options = connector.get("kv_connector_module_path"), connector["kv_connector_extra_config"]
    return names.is_taken_over(connector["kv_connector"], module, options)
