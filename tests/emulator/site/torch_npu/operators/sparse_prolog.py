"""The fused prolog as a decode engine's sparse attention calls it, in layers that have no indexer."""

from torch_npu.operators import cache  # noqa: F401 (it enters the operator that this one wraps)
from torch_npu.operators.tables import TORCH_NPU

_prolog = TORCH_NPU["npu_mla_prolog_v3"]


def npu_mla_prolog_v3(*, qc_qr_scale=1.0, kc_scale=1.0, tile_size=128, **arguments):
    assert qc_qr_scale == kc_scale == 1
    return _prolog(tile_size=tile_size, **arguments)


TORCH_NPU["npu_mla_prolog_v3"] = npu_mla_prolog_v3
