"""Staging memory: a fixed number of equal slots, shared so that no peer can take them all."""

import threading
from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.plan import Plan, Region

SLOTS = 16
SLOTS_PER_PEER = 4
SLOT_UNIT = 16 << 10  # Every slot is a multiple of this.


class Slots:
    """The staging slots of one direction. Any thread may take them and give them back.

    A peer gets more than one slot only while over half are free, so that stalled peers leave room for many others.
    """

    def __init__(self, start: int, slot_bytes: int) -> None:
        self._free = [start + index * slot_bytes for index in reversed(range(SLOTS))]
        self._held: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def take(self, peer: Hashable) -> int | None:
        with self._lock:
            allowed = SLOTS_PER_PEER if len(self._free) > SLOTS // 2 else 1
            if not self._free or self._held[peer] >= allowed:
                return None
            self._held[peer] += 1
            return self._free.pop()  # The one used last, which is likeliest to be in a CPU's cache.

    def give_back(self, peer: Hashable, address: int) -> None:
        with self._lock:
            self._free.append(address)
            self._held[peer] -= 1
            if not self._held[peer]:
                del self._held[peer]

    @property
    def in_use(self) -> int:
        return SLOTS - len(self._free)


class Staging:
    """A worker's staging buffer, with the copier that packs and unpacks it. Any thread may use it.

    The server packs into `outgoing` slots, and readers receive into `incoming` ones. A worker that does `both` keeps
    the two apart, or two such workers could deadlock. Any other uses only one of them, which then has the whole buffer.
    """

    def __init__(
        self, size: int, device: Device, regions: Sequence[Region], tensors: Sequence[torch.Tensor], both: bool
    ) -> None:
        sets = 2 if both else 1
        self._device = device
        self.slot_bytes = size // (sets * SLOTS * SLOT_UNIT) * SLOT_UNIT
        self.buffer = device.allocate(sets * SLOTS * self.slot_bytes)
        region = self.buffer.region
        self.outgoing = Slots(region.start, self.slot_bytes)
        self.incoming = Slots(region.end - SLOTS * self.slot_bytes, self.slot_bytes)
        self.copier = Copier(device, [*regions, region], [*tensors, self.buffer.tensor])
        self._cache = Copier(device, regions)  # Only checks plans. It lacks the slots, which no peer's plan may name.

    def check_sources(self, plan: Plan) -> None:
        """Raise ValueError unless every source run lies in the KV cache."""
        self._cache.check_sources([plan])

    def unpack(self, plan: Plan, slot: int, checksum: int | None) -> bool:
        """Put the plan's packed bytes in their targets. Returns False if they do not have that checksum."""
        if plan.quantiser is None:
            self.copier.copy([plan.unpacking(slot)])
            return checksum is None or self.copier.checksum([plan.reversed()]) == checksum
        if checksum is not None and self.copier.checksum([plan.unpacking(slot)]) != checksum:
            return False
        offset = slot - self.buffer.region.start
        with torch.inference_mode(), self._device.side_stream():
            plan.quantiser.in_place(self.buffer.tensor[offset : offset + plan.nbytes])
        self.copier.copy([plan.quantised().unpacking(slot)])
        return True
