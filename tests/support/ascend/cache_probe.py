"""For --worker-extension-cls: lets a test ask a running engine about its MLA cache."""

import hashlib

import torch


class CacheProbe:
    def _mla_pairs(self):
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        pairs = [layer.kv_cache for layer in layers if len(getattr(layer, "kv_cache", ())) == 2]
        assert pairs, "no layer has a pair of cache tensors"
        return pairs

    def has_mla_pages(self):
        """Whether, in every layer, a block's RoPE rows lie between its latent rows and the next block's."""
        return all(0 < b.data_ptr() - a.data_ptr() < a.stride(0) * a.itemsize for a, b in self._mla_pairs())

    def block_digests(self):
        """One for each block, over the latent and RoPE rows of all layers."""
        torch.npu.current_stream().record_event().synchronize()
        blocks = torch.cat([tensor.cpu().flatten(1) for pair in self._mla_pairs() for tensor in pair], 1)
        return [hashlib.sha256(block.view(torch.uint8).numpy()).hexdigest() for block in blocks]
