"""For --worker-extension-cls: digests of an engine's cache as it is, and as vllm-ascend would quantise it."""

import hashlib

import torch


class QuantisationProbe:
    """A digest is for one head in one block, so that engines of any TP can be compared. It starts with its place."""

    def stored_digests(self):
        return self._digests(lambda layer, pair: pair)

    def converted_digests(self):
        """On P: what vllm-ascend's layerwise connector would send, by the functions that it calls."""
        return self._digests(_convert)

    def _digests(self, convert):
        torch.npu.current_stream().record_event().synchronize()
        digests = []
        for name, layer in self.vllm_config.compilation_config.static_forward_context.items():
            if len(getattr(layer, "kv_cache", ())) != 2:
                continue
            for index, tensor in enumerate(convert(layer, layer.kv_cache)):
                heads = layer.impl.num_kv_heads
                if _is_quantised(layer):  # NZ
                    by_head = tensor.cpu().reshape(len(tensor), heads, -1)
                else:
                    by_head = tensor.cpu().transpose(1, 2).flatten(2)
                first = 0 if self.model_config.use_mla else self.rank * heads
                for block in by_head.contiguous().view(torch.uint8).numpy():
                    for head, data in enumerate(block, first):
                        digests.append(f"{name}/{index}/{head} {hashlib.sha256(data).hexdigest()[:16]}")
        return sorted(set(digests))


def _is_quantised(layer):
    return hasattr(layer, "k_cache_offset") or hasattr(layer, "fak_offset")


def _convert(layer, pair):
    from vllm_ascend.utils import trans_nd_to_nz

    if not _is_quantised(layer):
        return pair
    if hasattr(layer, "fak_offset"):
        pair = (
            torch.ops.vllm.quantize(pair[0], layer.fak_descale, layer.fak_descale_reciprocal, layer.fak_offset),
            pair[1],
        )
    else:
        layer.impl._prepare_c8_scales(layer, pair[0].device)
        pair = layer.impl._quantize_kv_to_int8(*pair, layer, len(pair[0]))
    return [trans_nd_to_nz(tensor.flatten(2)) for tensor in pair]
