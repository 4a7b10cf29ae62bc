"""Which block is in which slot of the host tier. The scheduler keeps this; every worker has the same slots."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_ascend_kv.store.keys import BlockKey


@dataclass(eq=False, slots=True)
class Entry:
    key: BlockKey
    slot: int
    parent: "Entry | None" = None  # The block before it, which stays as long as this one does.
    children: int = 0
    holds: int = 0
    filling: bool = True
    pooled: bool = False  # Seen in the pool at some time.
    label: Any = None  # The owner's, to know the entry by when it is evicted.


class HostIndex:
    """Evicts the least recently used entry that nobody holds and that no other entry continues."""

    def __init__(self, capacity: int, on_evict: Callable[[Entry], None] = lambda entry: None) -> None:
        self.capacity = capacity
        self.held = 0
        self._entries: dict[BlockKey, Entry] = {}
        self._by_age: OrderedDict[Entry, None] = OrderedDict()  # Lacks those that eviction has had to pass over.
        self._free = list(reversed(range(capacity)))
        self._on_evict = on_evict

    def __len__(self) -> int:
        return self.capacity - len(self._free)

    def get(self, key: BlockKey) -> Entry | None:
        return self._entries.get(key)

    def hold(self, key: BlockKey, parent: Entry | None = None) -> Entry | None:
        """Keep the key's entry until `release`. A new one is `filling`. None means that the tier is full.

        The caller must hold `parent`.
        """
        entry = self._entries.get(key)
        if entry is None:
            if not self._free and not self._evict_one():
                return None
            entry = self._entries[key] = Entry(key, self._free.pop())
        if entry.parent is None and parent is not None:
            entry.parent = parent
            parent.children += 1
        self.held += not entry.holds
        entry.holds += 1
        return entry

    def hold_again(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.held += not entry.holds
            entry.holds += 1

    def release(self, entries: Sequence[Entry]) -> None:
        """The first of `entries` becomes the most recently used."""
        for entry in reversed(entries):
            entry.holds -= 1
            if entry.holds:
                continue
            self.held -= 1
            if self._entries.get(entry.key) is entry:
                self._by_age[entry] = None
                self._by_age.move_to_end(entry)
            else:
                self._free_slot(entry)

    def forget(self, entry: Entry) -> None:
        """Nobody finds the entry any more. Its slot is free once nobody holds it."""
        if self._entries.get(entry.key) is entry:
            del self._entries[entry.key]
            self._by_age.pop(entry, None)
            self._on_evict(entry)
            if not entry.holds:
                self._free_slot(entry)

    def clear(self) -> None:
        for entry in list(self._entries.values()):
            self.forget(entry)

    def _evict_one(self) -> bool:
        while self._by_age:
            entry, _ = self._by_age.popitem(last=False)
            if not entry.holds and not entry.children:
                self.forget(entry)
                return True
        return False

    def _free_slot(self, entry: Entry) -> None:
        self._free.append(entry.slot)
        parent, entry.parent = entry.parent, None
        if parent is not None:
            parent.children -= 1
            if not parent.children and parent not in self._by_age and self._entries.get(parent.key) is parent:
                self._by_age[parent] = None
                self._by_age.move_to_end(parent, last=False)
