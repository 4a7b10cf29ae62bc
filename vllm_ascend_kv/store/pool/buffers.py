"""The memory through which one thread moves a batch of objects to or from the pool."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.layout import CACHE_LINE
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.store.pool.share import PoolObject


class PlacedObject(NamedTuple):
    """An object in a buffer."""

    obj: PoolObject
    address: int  # In the buffer's host memory.
    data: memoryview  # The bytes there.
    exposed: int  # The address that the back end gets.


def padded(size: int) -> int:
    """The room that an object takes in a buffer."""
    return -(-size // CACHE_LINE) * CACHE_LINE


def columns(batch: Sequence[PlacedObject]) -> tuple[list[str], list[int], list[int]]:
    """The names, addresses and sizes, as the back end takes them."""
    return [each.obj.name for each in batch], [each.exposed for each in batch], [each.obj.size for each in batch]


class ObjectBuffer:
    """Objects are packed and checked in `host`, and the back end reads and writes `exposed`.

    The two are the same memory, unless the link to the pool needs a buffer `on_device`. It holds one batch at a time.
    """

    def __init__(self, device: Device, size: int, on_device: bool) -> None:
        self.host = device.allocate_host(size)
        self.exposed = device.allocate(size) if on_device else self.host
        self._copier = Copier(device, [self.host.region, self.exposed.region]) if on_device else None

    def place(self, batch: Sequence[PoolObject]) -> list[PlacedObject]:
        memory, host, exposed = self.host.tensor.numpy().data, self.host.region.start, self.exposed.region.start
        offsets = accumulate((padded(obj.size) for obj in batch[:-1]), initial=0)
        return [
            PlacedObject(obj, host + offset, memory[offset : offset + obj.size], exposed + offset)
            for obj, offset in zip(batch, offsets, strict=True)
        ]

    def expose(self, objects: Sequence[PlacedObject]) -> None:
        """Make these neighbours ready for a put."""
        if self._copier:
            self._copier.copy([_to_exposed(objects)])

    def collect(self, objects: Sequence[PlacedObject]) -> None:
        """Bring these neighbours to `host` after a get."""
        if self._copier:
            self._copier.copy([_to_exposed(objects).reversed()])


def _to_exposed(objects: Sequence[PlacedObject]) -> Plan:
    first, last = objects[0], objects[-1]
    return Plan.of([first.address], [first.exposed], [last.address + last.obj.size - first.address])
