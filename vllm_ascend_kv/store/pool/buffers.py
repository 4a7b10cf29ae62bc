"""Moves objects between the host tier's slots and the memory that the pool's back end reads and writes.

That memory is on the device, so an NPU's copy engine does the work. There the CPU never copies an object that lies in
its slot as it is, as a fetched one normally does. Any other is packed or unpacked in a buffer on the host.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device, Npu
from vllm_ascend_kv.memory.layout import CACHE_LINE
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.store.host import HostTier
from vllm_ascend_kv.store.pool.objects import CHECKSUM_BYTES, checksum
from vllm_ascend_kv.store.pool.share import PoolObject


class PlacedObject(NamedTuple):
    """An object in a buffer."""

    obj: PoolObject
    start: int  # Counted from the buffer's.


def padded(size: int) -> int:
    """The room that an object takes in a buffer."""
    return -(-size // CACHE_LINE) * CACHE_LINE


def placed(batch: Sequence[PoolObject]) -> list[PlacedObject]:
    return list(map(PlacedObject, batch, accumulate((padded(obj.size) for obj in batch), initial=0)))


class ObjectBuffer:
    """Holds one batch of objects at a time, in `exposed`. Several threads may work on different objects of it."""

    def __init__(self, device: Device, size: int, tier: HostTier) -> None:
        self._tier, self._host = tier, device.allocate_host(size)
        self._bytes = self._host.tensor.numpy().data
        self.exposed = device.allocate(size) if isinstance(device, Npu) else self._host
        self._copier = Copier(device, list({tier.memory.region, self._host.region, self.exposed.region}))

    def columns(self, batch: Sequence[PlacedObject]) -> tuple[list[str], list[int], list[int]]:
        """The names, addresses and sizes, as the back end takes them."""
        addresses = [self.exposed.region.start + each.start for each in batch]
        return [each.obj.name for each in batch], addresses, [each.obj.size for each in batch]

    def pack(self, each: PlacedObject) -> None:
        """Bring an object from its slot to `exposed`, with its checksum."""
        self._copier.copy(self._packing(each))
        self._trailer(each)[:] = checksum(each.obj.name, self._payload(each))
        self._copier.copy([self._exposing(each)])

    def unpack(self, each: PlacedObject) -> bool:
        """Bring an object from `exposed` to its slot. Return whether its checksum is right."""
        self._copier.copy([self._exposing(each).reversed()])
        self._copier.copy([plan.reversed() for plan in self._packing(each)])
        # The checksum comes after the copies, because an earlier read that failed may still be writing to `exposed`.
        return checksum(each.obj.name, self._payload(each)) == self._trailer(each)

    def _packing(self, each: PlacedObject) -> list[Plan]:
        """From the slot to the host buffer, unless the slot has the payload in one piece."""
        if each.obj.offset is not None:
            return []
        slot, target = self._tier.address(each.obj.slot), self._host.region.start + each.start
        return [plan.shifted(slot, target) for plan in each.obj.packing]

    def _exposing(self, each: PlacedObject) -> Plan:
        """The payload and the checksum, from where they lie on the host to `exposed`, if that is elsewhere."""
        obj, size = each.obj, each.obj.size - CHECKSUM_BYTES
        host, exposed = self._host.region.start + each.start, self.exposed.region.start + each.start
        payload = host if obj.offset is None else self._tier.address(obj.slot) + obj.offset
        plan = Plan.of([payload, host + size], [exposed, exposed + size], [size, CHECKSUM_BYTES])
        return plan[plan.source != plan.target]

    def _payload(self, each: PlacedObject) -> memoryview:
        offset, size = each.obj.offset, each.obj.size - CHECKSUM_BYTES
        return (
            self._bytes[each.start :][:size]
            if offset is None
            else self._tier.memory.slot(each.obj.slot)[offset:][:size]
        )

    def _trailer(self, each: PlacedObject) -> memoryview:
        return self._bytes[each.start :][each.obj.size - CHECKSUM_BYTES : each.obj.size]
