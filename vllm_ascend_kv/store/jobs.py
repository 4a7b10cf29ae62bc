"""What the scheduler asks of every worker, and what they report."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_ascend_kv.store.keys import Key

# For each section of a cache group, where its layers are cut into objects: 0, ..., the number of layers.
Cuts = tuple[tuple[int, ...], ...]


class Move(NamedTuple):
    """One block on the device and its slot in the host tier."""

    group: int
    block: int
    slot: int


class Item(NamedTuple):
    """One block in the pool and its slot in the host tier."""

    key: Key
    slot: int
    cuts: Cuts


@dataclass(frozen=True)
class Copy:
    """Between the device and the host tier. It cannot fail."""

    job: int
    moves: list[Move]
    request_id: str = ""  # Set if vLLM waits for `finished_recving`.


@dataclass(frozen=True)
class Transfer:
    """Between the host tier and the pool. Any of its items may fail."""

    job: int
    items: list[Item]


class Report(NamedTuple):
    """Every worker sends one for every job, once it has stopped touching the job's memory."""

    job: int
    failed_slots: frozenset[int] = frozenset()
