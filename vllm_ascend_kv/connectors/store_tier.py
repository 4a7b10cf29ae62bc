"""The host tier as the scheduler sees it: its entries, the jobs on them, and the step that carries new jobs."""

from vllm_ascend_kv.connectors.store_events import Events
from vllm_ascend_kv.connectors.store_request import Tracked
from vllm_ascend_kv.connectors.store_step import Step, WorkerDescription
from vllm_ascend_kv.memory.layout import Group
from vllm_ascend_kv.store.index import Entry, HostIndex
from vllm_ascend_kv.store.keys import Key
from vllm_ascend_kv.store.ledger import Ledger


class Tier:
    def __init__(self, groups: list[Group], workers: list[WorkerDescription], events: Events) -> None:
        self.groups, self.events = groups, events
        # Metrics count the tokens of one group only.
        self.counted_group = next((index for index, group in enumerate(groups) if group.reach is None), 0)
        self.index = HostIndex(min(worker.capacity for worker in workers), events.evicted)
        self.ledger = Ledger(self.index, len(workers))
        self.step = Step()

    def entries(self, state: Tracked, tokens: int) -> list[tuple[int, Entry]]:
        return [(position, entry) for position, key in state.needed(tokens) if (entry := self.index.get(key))]

    def hold(self, state: Tracked, position: int, key: Key, previous: Entry | None) -> Entry | None:
        """A window's blocks are of use without the ones before them, so they have no parent."""
        group, is_new = self.groups[key.group], not self.index.get(key)
        continues = previous is not None and previous.key.group == key.group and group.reach is None
        entry = self.index.hold(key, previous if continues else None)
        if entry and is_new:
            self.events.describe(entry, state.request, position * group.block_size, (position + 1) * group.block_size)
        return entry
