"""Writes that are still on a stream: those of the operators that fill the KV cache, and `index_copy_`.

Later operators on that stream see such a write. Memory does not hold it until the stream lands it, so a reader on
another stream, or one with a raw pointer, gets stale bytes unless it has waited for an event.
"""

import numpy as np
import torch

from torch_npu import streams

_overlays = {}  # For a stream and a storage's address: an overlay for each dtype, and the writes that have not landed.
_library = torch.library.Library("npu_emulator", "FRAGMENT")
_aten = torch.library.Library("aten", "IMPL")


class _Overlay:
    """A storage's elements as its stream has last written them, and how many writes to each have not landed."""

    def __init__(self, tensor):
        nbytes = tensor.untyped_storage().nbytes() // tensor.element_size() * tensor.element_size()
        self._values = torch.from_numpy(np.empty(nbytes, np.uint8)).view(tensor.dtype)
        self._counts = torch.from_numpy(np.zeros(len(self._values), np.int16))  # NumPy touches no page for this.
        self.position = 0  # Of the last write.

    def shaped_like(self, tensor):
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        return self._values.as_strided(*geometry), self._counts.as_strided(*geometry)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


@torch.inference_mode()
def write(tensor, index, values):
    """`tensor[index] = values`, on the current stream. The tensors are CPU views."""
    stream, address = streams.current(), _address(tensor)
    index = tuple(part.clone() if isinstance(part, torch.Tensor) else part for part in index)
    values = values.to(tensor.dtype, copy=True)

    def land():
        tensor[index] = values
        counts[index] -= 1
        unlanded.remove(land)
        if not unlanded:
            del _overlays[stream, address]
            torch.ops.npu_emulator.watch(address, False)

    with stream.lock:
        if (stream, address) not in _overlays:
            _overlays[stream, address] = {}, set()
            torch.ops.npu_emulator.watch(address, True)
        by_dtype, unlanded = _overlays[stream, address]
        overlay = by_dtype[tensor.dtype] = by_dtype.get(tensor.dtype) or _Overlay(tensor)
        latest, counts = overlay.shaped_like(tensor)
        latest[index] = values
        counts[index] += 1
        unlanded.add(land)
        stream.launch(land)
        overlay.position = stream.launched


def read(tensor, index):
    """`tensor[index]` as the current stream sees it."""
    stream = streams.current()
    with stream.lock:
        by_dtype, _ = _overlays.get((stream, _address(tensor)), ({}, None))
        if tensor.dtype not in by_dtype:
            return tensor[index].clone()
        latest, counts = by_dtype[tensor.dtype].shaped_like(tensor)
        return torch.where(counts[index] > 0, latest[index], tensor[index])


def catch_up(address):
    """An operator that does not use `read` is about to touch this storage. With 0, the host waits for a result."""
    stream = streams.current()
    if not address:
        return stream.land()
    with stream.lock:  # Another thread may be half-way through a write on the same stream.
        by_dtype, _ = _overlays.get((stream, address), ({}, None))
        position = max((overlay.position for overlay in by_dtype.values()), default=0)
    stream.land(position)


def _index_copy_(target, dim, index, source):
    for read_first in (index, source):
        catch_up(_address(read_first))
    on_host, index, source = map(torch.ops.npu_emulator.as_host, (target, index, source))
    with torch._C.DisableTorchFunction():
        write(on_host, (*[slice(None)] * (dim % target.dim()), index), source)
    return target


def install():
    _library.define("catch_up(int address) -> ()")
    _library.impl("catch_up", catch_up, "CompositeExplicitAutograd")
    _aten.impl("index_copy_", _index_copy_, "PrivateUse1")
