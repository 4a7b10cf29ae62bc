"""vllm-ascend's int8 decode caches, C8 GQA and FA-quant MLA, whose prefill engines keep the model's dtype.

Their scales are weights of the attention module, so D has them too and quantises what it reads. Each kind is done in
the precision in which vllm-ascend does it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from vllm_ascend_kv.memory.layout import Layer, Layout
from vllm_ascend_kv.memory.plan import Quantiser, Scales
from vllm_ascend_kv.memory.routes import Quantisers

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def uses_c8(vllm_config: VllmConfig) -> bool:
    return bool(getattr(vllm_config.quant_config, "enable_c8_quant", False))


def uses_fa_quant(vllm_config: VllmConfig) -> bool:
    return bool(getattr(vllm_config.quant_config, "enable_fa_quant", False)) and vllm_config.model_config.use_mla


def has_static_scales(module: Any, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether this layer's cache is one of the two kinds."""
    is_int8 = [tensor.dtype == torch.int8 for tensor in tensors]
    if hasattr(module, "k_cache_offset"):
        return is_int8 == [True, True]
    return hasattr(module, "fak_descale_reciprocal") and is_int8 == [True, False]


def quantisers(vllm_config: VllmConfig, layout: Layout) -> Quantisers:
    dtype, found = vllm_config.model_config.dtype, {}
    for layer in layout.layers:
        if layer.segments and not layout.groups[layer.group].recurrent:
            view = layer.segments[0]
            channels = view.heads.count * view.tiles.count * view.width // dtype.itemsize
            module = vllm_config.compilation_config.static_forward_context[layer.name]
            for index, scales in enumerate(_scales(module, layer, channels)):
                found[layer.name, index] = Quantiser(scales, dtype, range(channels))
    return found


def _scales(module: Any, layer: Layer, channels: int) -> Iterator[Scales]:
    """For each int8 tensor of the layer."""
    if hasattr(module, "k_cache_offset"):
        own = slice(layer.shard * channels, (layer.shard + 1) * channels)
        yield from (partial(_c8_scales, module, tensor, own) for tensor in "kv")
    else:
        yield lambda: (module.fak_descale_reciprocal.flatten().float(), module.fak_offset.flatten().float())


def _c8_scales(module: Any, tensor: str, own: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """A weight has one value for all channels, one for each of this rank's, or one for each of all ranks'."""
    if hasattr(module, f"_c8_{tensor}_inv_scale"):  # The first forward pass has cut them and put them on the device.
        return getattr(module, f"_c8_{tensor}_inv_scale").flatten(), getattr(module, f"_c8_{tensor}_offset").flatten()
    stored = (getattr(module, f"{tensor}_cache_{kind}").flatten() for kind in ("scale", "offset"))
    scale, offset = (values[own] if len(values) > own.stop - own.start else values for values in stored)
    return 1.0 / scale, offset
