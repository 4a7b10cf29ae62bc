"""triton-ascend's own `sort`, with which a rank picks its share of a sparse indexer's tokens."""

import numpy as np

from torch_npu import absent, triton_ascend


def sort(values, dim=-1, descending=False):
    ordered = np.sort(values.handle.data, dim)
    return triton_ascend._tensor(np.flip(ordered, dim) if descending else ordered, values.dtype)


absent.WORKING["triton.language.extra.cann.extension.sort"] = sort
