"""What the scheduler asks of every worker, and the threads that do such work."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from vllm_ascend_kv.store.keys import Key

logger = logging.getLogger("vllm.ascend_kv")
T = TypeVar("T")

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


class Lane:
    """Threads that start calls in order. Unlike an executor's, they cannot keep a process from ending."""

    def __init__(self, name: str, threads: int = 1, enter: Callable[[], None] = lambda: None) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._run, args=(enter,), name=f"kv-{name}", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def _run(self, enter: Callable[[], None]) -> None:
        enter()
        while (work := self._calls.get()) is not None:
            future, call = work
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    logger.exception("The KV store failed")
                    future.set_exception(error)

    def close(self, seconds: float = 1) -> None:
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join(seconds)
