"""The host tier as the scheduler sees it: its entries, the jobs on them, and the step that carries new jobs."""

from typing import Protocol

from vllm_ascend_kv.identity.prompts import PromptRequest
from vllm_ascend_kv.store.index import Entry, HostIndex
from vllm_ascend_kv.store.keys import BlockKey
from vllm_ascend_kv.store.ledger import JobLedger
from vllm_ascend_kv.store.policies import HitPolicy
from vllm_ascend_kv.store.request import StoreRequest
from vllm_ascend_kv.store.step import StepJobs


class TierListener(Protocol):
    """Hears what enters and leaves the host tier."""

    def describe(self, entry: Entry, request: PromptRequest, start: int, stop: int) -> None:
        """A new entry will hold the request's tokens from `start` to `stop`."""

    def filled(self, entry: Entry) -> None:
        """Every worker has written the entry's slot."""

    def evicted(self, entry: Entry) -> None:
        """The entry has left the index, perhaps without ever having been filled."""


class HostTierState:
    """What the `Fetcher`, the `Saver` and the `SwapSpace` share. For the scheduler's thread only.

    `capacities` has each worker's number of slots. All workers use the same slots, so the smallest counts.
    """

    def __init__(self, policies: list[HitPolicy], capacities: list[int], is_shared: bool, events: TierListener) -> None:
        self.is_shared = is_shared  # Some ranks read slots that others write.
        self.policies, self.events = policies, events
        self.groups = [policy.group for policy in policies]
        # Every group holds the same tokens, so metrics count one: the first with full attention, if there is any.
        self.counted_group = next((index for index, policy in enumerate(policies) if policy.is_chain), 0)
        self.index = HostIndex(min(capacities), events.evicted)
        self.jobs = JobLedger(self.index, len(capacities))
        self.step = StepJobs()

    def entries(self, store_request: StoreRequest, tokens: int) -> list[tuple[int, Entry]]:
        """Those blocks of a hit of `tokens` tokens that the tier has, each with its position in its block table."""
        return [(position, entry) for position, key in store_request.needed(tokens) if (entry := self.index.get(key))]

    def hold(self, store_request: StoreRequest, position: int, key: BlockKey, previous: Entry | None) -> Entry | None:
        """Hold the key's entry, making it if need be, as a child of `previous`. None means that the tier is full.

        A window's blocks and snapshots are of use without the ones before them, so they get no parent.
        """
        group, is_new = self.groups[key.group], not self.index.get(key)
        continues = previous is not None and previous.key.group == key.group and self.policies[key.group].is_chain
        entry = self.index.hold(key, previous if continues else None)
        if entry and is_new:
            self.events.describe(
                entry, store_request.request, position * group.block_size, (position + 1) * group.block_size
            )
        return entry
