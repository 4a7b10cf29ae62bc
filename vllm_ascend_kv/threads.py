"""Background threads for calls that block, and what becomes of a background thread's failure."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

logger = logging.getLogger("vllm.ascend_kv")

T = TypeVar("T")


class ErrorLatch:
    """Carries an exception from a background thread to the thread that runs the engine, where it ends the engine.

    It is for work that serves no single request. Going on without that work would leave requests waiting for ever.
    Any thread may `guard` its work, which keeps the first exception. The engine's thread calls `check`, which raises.
    """

    def __init__(self) -> None:
        self._error: Exception | None = None

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._error is None:
                logger.exception("A KV connector's background work failed")
                self._error = error

    def check(self) -> None:
        if self._error:
            raise RuntimeError(f"a KV connector's background work failed: {self._error!r}") from self._error


class DaemonExecutor:
    """Threads that start calls in order. Unlike a `ThreadPoolExecutor`'s, they cannot keep a process from ending.

    Any thread may `submit` or `close`. Each of the executor's threads calls `enter` first. A call's exception goes to
    its future, and unless `quiet` to the log too.
    """

    def __init__(
        self, name: str, threads: int = 1, enter: Callable[[], None] = lambda: None, quiet: bool = False
    ) -> None:
        self._name, self._quiet = name, quiet
        self._lock, self._is_closed = threading.Lock(), False
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._run, args=(enter,), name=f"kv-{name}", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._is_closed:  # Whoever waited for it would wait for ever.
                future.set_exception(RuntimeError(f"the KV {self._name} threads have ended"))
            else:
                self._calls.put((future, call))
        return future

    def _run(self, enter: Callable[[], None]) -> None:
        self._complete(Future(), enter)
        while work := self._calls.get():
            self._complete(*work)
            del work  # Or an idle thread would keep its last call's arguments and result alive.

    def _complete(self, future: Future[Any], call: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                if not self._quiet:
                    logger.exception("A KV %s call failed", self._name)
                future.set_exception(error)

    def close(self, wait_seconds: float = 1) -> None:
        """The threads end after the calls that were submitted. Later ones fail."""
        with self._lock:
            self._is_closed = True
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(wait_seconds)
