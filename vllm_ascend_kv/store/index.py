"""Which block is in which slot of the host tier. The scheduler keeps this; every worker has the same slots."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_ascend_kv.store.keys import BlockKey


@dataclass(eq=False, slots=True)
class Entry:
    """One block in the host tier.

    1. Filling: `HostIndex.hold` has given it a slot, and a save or a fetch is writing that. It cannot be loaded yet.
    2. Filled: every worker has reported that job. It stays while a request or a job holds it, or it has children.
    3. Evictable: it has neither holds nor children. Another hold takes it back to 2.
    4. Forgotten, by eviction, a failed fetch or a reset: its key no longer finds it. Its slot is free once the last
       hold is released.
    """

    key: BlockKey
    slot: int
    parent: "Entry | None" = None  # The block before it in the prompt, which is not evicted before this one.
    children: int = 0
    holds: int = 0
    filling: bool = True
    pooled: bool = False  # Seen in the pool at some time.
    is_fetched: bool = False  # A fetch fills its slot, so its bytes are in the pool's order and not the device's.
    label: Any = None  # Whatever the `TierListener` keeps here, to name the block in its events.


class HostIndex:
    """The host tier's entries and free slots. For the scheduler's thread only.

    It evicts the least recently used entry that nobody holds and that has no children, so a prefix goes from its end.
    """

    def __init__(self, capacity: int, on_evict: Callable[[Entry], None] = lambda entry: None) -> None:
        self.capacity = capacity
        self.num_held = 0  # The entries that have at least one hold.
        self._entries: dict[BlockKey, Entry] = {}
        # Candidates for eviction, the oldest first. Eviction drops those that are held or have children; they return
        # when they are released or lose their last child.
        self._by_age: OrderedDict[Entry, None] = OrderedDict()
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
        if not entry.holds:
            self.num_held += 1
        entry.holds += 1
        return entry

    def hold_again(self, entries: Sequence[Entry]) -> None:
        """Add a hold to each of these existing entries."""
        for entry in entries:
            if not entry.holds:
                self.num_held += 1
            entry.holds += 1

    def release(self, entries: Sequence[Entry]) -> None:
        """Drop one hold of each entry. The first of them becomes the most recently used."""
        for entry in reversed(entries):
            entry.holds -= 1
            if entry.holds:
                continue
            self.num_held -= 1
            if self._entries.get(entry.key) is entry:
                self._by_age[entry] = None
                self._by_age.move_to_end(entry)
            else:
                self._free_slot(entry)

    def forget(self, entry: Entry) -> None:
        """Remove the entry's key from the index. Its slot is free once nobody holds it."""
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
