"""What the scheduler asks of every worker, and what they report."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_ascend_kv.store.keys import BlockKey

# For each section of a cache group, where its layers are cut into objects: 0, ..., the number of layers.
Cuts = tuple[tuple[int, ...], ...]


class DeviceBlock(NamedTuple):
    """One block on the device and its slot in the host tier."""

    group: int
    block: int
    slot: int
    is_fetched: bool = False  # As in its `Entry`.


class PoolBlock(NamedTuple):
    """One block in the pool and its slot in the host tier."""

    key: BlockKey
    slot: int
    cuts: Cuts
    is_fetched: bool  # As in its `Entry`.


@dataclass(frozen=True)
class CopyJob:
    """Blocks to copy between the device and the host tier: a load or a save. It cannot fail."""

    job: int
    moves: list[DeviceBlock]
    request_id: str = ""  # Set if vLLM waits for `finished_recving`.


@dataclass(frozen=True)
class PoolJob:
    """Blocks to move between the host tier and the pool: a fetch or a publish. Any of its items may fail.

    1. The scheduler opens it in the `JobLedger`, which holds its slots, and sends it with a step.
    2. Each worker's `PoolTransfers` moves that rank's share of the objects, until it is done, fails or runs out of
       time.
    3. Each worker sends a `JobReport` with the slots that it did not finish.
    4. After the last report the ledger releases the slots. A block has failed if it did on any worker.
    """

    job: int
    items: list[PoolBlock]


class JobReport(NamedTuple):
    """A worker's word that it has stopped touching a job's memory. Every worker sends one for every job."""

    job: int
    failed_slots: frozenset[int] = frozenset()
