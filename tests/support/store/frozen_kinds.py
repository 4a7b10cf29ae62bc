"""Tiny engines for the kinds of object that `format_1_states.json` and `format_1_token_shards.json` hold."""

import torch

from harness.rig.engine import IS_OLD_VLLM, RigEngine, specs
from harness.rig.fake_model import allocator, layers_of
from tests.support.ascend.converted_layouts import HISTORY, GatedDeltaNetAttention

LAYERS = layers_of("state", "full", heads=2, head_size=4)
WIDTHS = (2, 2, 4)  # The channels of one head in Q, K and V.


def hybrid(config, tp, block_size, drafts=0):
    """GDN beside attention whose kernel has blocks of 16."""
    state, heads = LAYERS[0], 2 // tp
    shapes = (HISTORY + drafts, heads * sum(WIDTHS)), (heads, WIDTHS[-1], 2)

    def allocate(layers, tp, num_blocks, block_size):
        convolution, recurrent = (torch.zeros(num_blocks, *shape, dtype=torch.bfloat16) for shape in shapes)
        parts = convolution[:, :HISTORY].split([heads * width for width in WIDTHS], 2)
        views = [*(part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts), recurrent]
        attention = allocator(kernel_block_size=16)(layers[1:], tp, num_blocks, block_size)
        return attention | {state.name: ([convolution, recurrent], [view[:, None] for view in views])}

    def spec_of(layer, tp, block_size):
        if layer.kind == "state":
            mode = {"mamba_cache_mode": "align"} if IS_OLD_VLLM else {}
            return specs.MambaSpec(block_size=block_size, shapes=shapes, dtypes=(torch.bfloat16,) * 2, **mode)
        plain = specs.FullAttentionSpec if IS_OLD_VLLM else specs.AttentionSpec
        return plain(block_size=block_size, num_kv_heads=heads, head_size=4, dtype=torch.bfloat16)

    def configure(vllm_config):
        module = GatedDeltaNetAttention(conv_kernel_size=HISTORY + 1)
        vllm_config.compilation_config.static_forward_context = {state.name: module}

    settings = {"allocate": allocate, "spec_of": spec_of, "configure": configure}
    return RigEngine(config, layers=LAYERS, tp=tp, block_size=block_size, **settings)


def token_by_token(config, tp):
    """MLA whose tokens take turns between two ranks."""
    return RigEngine(config, layers=layers_of("mla", head_size=4), tp=tp, dcp=2, interleave=1)
