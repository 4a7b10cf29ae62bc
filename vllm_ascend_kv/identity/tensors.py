"""A digest of tensors in memory."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash


def tensors_digest(nested: object) -> str:
    """Covers every byte of the tensors in `nested`, which may hold lists, mappings and plain values too."""
    digest = xxhash.xxh3_128()
    for part in _parts(nested):
        digest.update(part)
    return digest.hexdigest()


def _parts(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach()).view(-1)
        yield flat.view(torch.uint8).numpy()
    elif isinstance(value, Mapping):
        yield from _parts([(key, value[key]) for key in sorted(value)])
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from _parts(item)
    else:
        yield ascii(value).encode()
