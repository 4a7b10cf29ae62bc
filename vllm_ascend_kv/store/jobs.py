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


class PoolBlock(NamedTuple):
    """One block in the pool and its slot in the host tier."""

    key: BlockKey
    slot: int
    cuts: Cuts


@dataclass(frozen=True)
class CopyJob:
    """Between the device and the host tier. It cannot fail."""

    job: int
    moves: list[DeviceBlock]
    request_id: str = ""  # Set if vLLM waits for `finished_recving`.


@dataclass(frozen=True)
class PoolJob:
    """Between the host tier and the pool. Any of its items may fail."""

    job: int
    items: list[PoolBlock]


class JobReport(NamedTuple):
    """Every worker sends one for every job, once it has stopped touching the job's memory."""

    job: int
    failed_slots: frozenset[int] = frozenset()
