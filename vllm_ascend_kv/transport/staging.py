"""Staging memory: a fixed number of equal slots, shared so that no peer can take them all."""

import threading
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.plan import Plan, Region, concatenated
from vllm_ascend_kv.memory.quantising import quantise

SLOTS = 16
RESERVED_SLOTS = 8
SLOTS_PER_CHUNK = 4
SLOT_UNIT = 16 << 10  # Every slot is a multiple of this.


class Slots:
    """The staging slots of one direction. Any thread may take them and give them back.

    The last `RESERVED_SLOTS` go only to peers that hold none, one each, so that stalled peers leave room for others.
    """

    def __init__(self, start: int, slot_bytes: int) -> None:
        self._start, self._slot_bytes = start, slot_bytes
        self._is_taken = bytearray(SLOTS)
        self._held: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def take(self, peer: Hashable, nbytes: int) -> Region | None:
        """Consecutive slots for so many bytes, if this peer may have them now."""
        count = -(-nbytes // self._slot_bytes)
        with self._lock:
            may_take = SLOTS - self.in_use - count >= RESERVED_SLOTS or (count == 1 and peer not in self._held)
            first = self._is_taken.find(bytes(count))  # The lowest are used most, and likeliest in a CPU's cache.
            if not may_take or first < 0:
                return None
            self._is_taken[first : first + count] = [True] * count
            self._held[peer] += count
            return Region(self._start + first * self._slot_bytes, count * self._slot_bytes)

    def give_back(self, peer: Hashable, slots: Region) -> None:
        first, count = (slots.start - self._start) // self._slot_bytes, slots.size // self._slot_bytes
        with self._lock:
            self._is_taken[first : first + count] = bytes(count)
            self._held[peer] -= count
            if not self._held[peer]:
                del self._held[peer]

    def is_held_by(self, peer: Hashable) -> bool:
        return peer in self._held

    def is_crowded_for(self, peer: Hashable) -> bool:
        """Whether other peers hold so many that this one could not have a whole chunk's."""
        return SLOTS - (self.in_use - self._held[peer]) - SLOTS_PER_CHUNK < RESERVED_SLOTS

    @property
    def in_use(self) -> int:
        return self._is_taken.count(True)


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

    def check_sources(self, plans: Sequence[Plan]) -> None:
        """Raise ValueError unless every source run lies in the KV cache."""
        self._cache.check_sources(plans)

    def unpack(self, plans: Sequence[Plan], wanted: Sequence[bool], address: int, checksum: int | None) -> bool:
        """Put the bytes that are packed at `address` in their targets, but only those of the `wanted` plans.

        The plans must be fit to be `concatenated`. Returns False if the bytes do not have that checksum.
        """
        plan = concatenated(plans)
        is_verified_in_cache = plan.quantiser is None and all(wanted)
        if checksum is not None and not is_verified_in_cache and self._checksum(plan.unpacking(address)) != checksum:
            return False
        if plan.quantiser is None:
            unpacking = plan.unpacking(address)
        else:
            offset = address - self.buffer.region.start
            with torch.inference_mode(), self._device.side_stream():
                unpacking = quantise(plans, self.buffer.tensor[offset : offset + plan.nbytes])
        self.copier.copy([unpacking if all(wanted) else unpacking[np.repeat(wanted, list(map(len, plans)))]])
        return checksum is None or not is_verified_in_cache or self._checksum(plan.reversed()) == checksum

    def _checksum(self, plan: Plan) -> int:
        return self.copier.checksum([plan])
