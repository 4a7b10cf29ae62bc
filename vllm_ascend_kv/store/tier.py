"""The host tier as the scheduler sees it: its entries, the jobs on them, and the step that carries new jobs."""

from typing import Any, Protocol

from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.store.index import Entry, HostIndex
from vllm_ascend_kv.store.keys import BlockKey
from vllm_ascend_kv.store.ledger import JobLedger
from vllm_ascend_kv.store.request import StoreRequest
from vllm_ascend_kv.store.step import StepJobs


class TierListener(Protocol):
    """Hears what enters and leaves the host tier."""

    def describe(self, entry: Entry, request: Any, start: int, stop: int) -> None: ...

    def filled(self, entry: Entry) -> None: ...

    def evicted(self, entry: Entry) -> None: ...


class HostTierState:
    def __init__(self, groups: list[CacheGroup], capacities: list[int], events: TierListener) -> None:
        self.groups, self.events = groups, events
        # Metrics count the tokens of one group only.
        self.counted_group = next((index for index, group in enumerate(groups) if group.reach is None), 0)
        self.index = HostIndex(min(capacities), events.evicted)
        self.ledger = JobLedger(self.index, len(capacities))
        self.step = StepJobs()

    def entries(self, state: StoreRequest, tokens: int) -> list[tuple[int, Entry]]:
        return [(position, entry) for position, key in state.needed(tokens) if (entry := self.index.get(key))]

    def hold(self, state: StoreRequest, position: int, key: BlockKey, previous: Entry | None) -> Entry | None:
        """A window's blocks are of use without the ones before them, so they have no parent."""
        group, is_new = self.groups[key.group], not self.index.get(key)
        continues = previous is not None and previous.key.group == key.group and group.reach is None
        entry = self.index.hold(key, previous if continues else None)
        if entry and is_new:
            self.events.describe(entry, state.request, position * group.block_size, (position + 1) * group.block_size)
        return entry
