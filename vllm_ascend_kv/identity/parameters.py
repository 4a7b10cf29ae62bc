"""The identity of the weights that a running engine holds, which a live update makes differ from its checkpoint.

Each rank samples its parameters in two ways. A grid over every tensor shows *that* they have changed. The first
elements of every tensor lie on the first rank under any TP, so they *name* the new weights alike in all engines.
"""

import contextlib
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vllm_ascend_kv.identity.tensors import tensors_digest
from vllm_ascend_kv.identity.weights import config_identity, weights_identity

GRID_POINTS = 16  # Along each axis of a matrix.
LEADING_ELEMENTS = 32
_FRACTAL_NZ = 29  # torch_npu's number for the NZ format.


class WeightSample(NamedTuple):
    """Digests of samples of one rank's parameters."""

    grid: str  # Differs after an update.
    leading: frozenset[str]  # A digest for each tensor. Empty except on the first TP rank.
    checkpoint: str  # Where vLLM last loaded weights from, which an update over the network leaves as it was.


def grid_digest(model: torch.nn.Module, with_experts: bool) -> str:
    """Digest a grid of elements of every parameter."""
    grids = [
        weight[tuple(slice(None, None, max(1, size // GRID_POINTS)) for size in weight.shape)].flatten().float()
        for name, weight in _parameters(model)
        if with_experts or "experts" not in name
    ]
    return tensors_digest([torch.cat(same) for same in _by_device(grids)])


def leading_digests(model: torch.nn.Module) -> frozenset[str]:
    """Digest each parameter's first elements. Experts are left out: their ranks depend on the deployment."""
    digests = set()
    for name, weight in _parameters(model):
        if "experts" not in name:
            # A fused projection such as QKV counts as its parts, as in the checkpoint.
            sizes = getattr(model.get_submodule(name.rpartition(".")[0]), "output_partition_sizes", None) or ()
            parts = weight.split(list(sizes)) if sum(sizes) == len(weight) else [weight]
            digests |= {tensors_digest(_leading(name, part, part.dim()).float()) for part in parts if len(part)}
    return frozenset(digests)


class WeightNames:
    """Names an engine's weights after each change. The same weights get the same name again."""

    def __init__(
        self, name: str, samples: Mapping[int, WeightSample], checkpoint: Path | None, dtype: torch.dtype
    ) -> None:
        """`name` is that of the weights at start-up, and `checkpoint` their folder unless the operator named them."""
        self._samples = dict(samples)
        self._checkpoint, self._dtype = checkpoint, dtype
        self._config = config_identity(checkpoint) if checkpoint else name
        self._names = {self._grids(): name}
        self._taken = {name, self._name_by_samples()}

    def update(self, samples: Mapping[int, WeightSample]) -> str:
        """The weights' name after a change. `samples` are those of the ranks that have changed."""
        self._samples |= samples
        if (grids := self._grids()) not in self._names:
            folder = Path(next(iter(samples.values())).checkpoint)
            candidates = [self._name_by_checkpoint(folder), self._name_by_samples()]
            # A candidate that other weights have had cannot tell them from these. If none is left, a random name
            # keeps the engine from sharing KV.
            free = (name for name in candidates if name and name not in self._taken)
            self._names[grids] = next(free, f"unknown-{secrets.token_hex(16)}")
            self._taken.update(filter(None, candidates))
        return self._names[grids]

    def _grids(self) -> tuple[str, ...]:
        return tuple(self._samples[rank].grid for rank in sorted(self._samples))

    def _leading(self) -> set[str]:
        return {digest for sample in self._samples.values() for digest in sample.leading}

    def _name_by_samples(self) -> str:
        return f"live-{tensors_digest([self._config, sorted(self._leading())])}"

    def _name_by_checkpoint(self, folder: Path) -> str | None:
        """The name that an engine started from `folder` has, if the samples show that these are its weights."""
        from safetensors import SafetensorError, safe_open

        with contextlib.suppress(OSError, ValueError, RuntimeError, SafetensorError):
            if self._checkpoint and config_identity(folder) == self._config:
                missing = self._leading()
                for path in folder.glob("*.safetensors"):
                    with safe_open(path, "pt") as file:
                        for name in filter(lambda name: "experts" not in name, file.keys()):
                            if shape := (stored := file.get_slice(name)).get_shape():
                                values = _leading(name, stored, len(shape))
                                missing -= {tensors_digest(values.to(t).float()) for t in (self._dtype, torch.float32)}
                return None if missing else weights_identity(folder)
        return None


def _parameters(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters that can be sampled.

    Quantised tensors are left out and show through their scales. So are those in Ascend's NZ format, since slicing one
    would convert all of it.
    """
    npu = sys.modules.get("torch_npu")
    for name, weight in model.named_parameters():
        is_plain = weight.is_floating_point() and weight.element_size() > 1 and not weight.is_meta
        is_nz = npu and weight.device.type == "npu" and npu.get_npu_format(weight) == _FRACTAL_NZ
        if is_plain and not is_nz and weight.numel() > 1:
            yield name, weight.data


def _leading(name: str, weight: Any, dimensions: int) -> torch.Tensor:
    """The first elements of a tensor or of a safetensors slice, which lie on the first rank under any TP."""
    if dimensions > 1:
        first_row = weight[(slice(1),) * (dimensions - 1)]
        return first_row.flatten()[:LEADING_ELEMENTS]
    # A vector other than a norm's may have a single element for each rank.
    return weight[:][: LEADING_ELEMENTS if "norm" in name else 1]


def _by_device(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        yield [tensor for tensor in tensors if tensor.device == device]
