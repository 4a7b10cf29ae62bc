"""Keeps calls into LLM-DataDist out of each other's way."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

LULL_SECONDS = 1.0  # Longer than the gaps between the pulls of one request.


class DataDistCalls:
    """Knows which clusters have a link, and whether a call is under way. Any thread may call it.

    The library allows one link to a cluster, holds up all pulls while it unlinks, and must be finalized alone.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._linked: set[int] = set()
        self._wanted: Counter[int] = Counter()  # Clusters for which a new link waits.
        self._under_way = 0
        self._last_ended = 0.0
        self._closing = self._closed = False

    def reserve(self, cluster: int, seconds: float) -> bool:
        """Take the right to link to a cluster, or return False if its previous link is not gone within `seconds`."""
        with self._changed:
            self._wanted += Counter([cluster])
            self._changed.notify_all()
            free = self._changed.wait_for(lambda: cluster not in self._linked, seconds)
            self._wanted -= Counter([cluster])
            if free:
                self._linked.add(cluster)
            return free

    def release(self, cluster: int) -> None:
        with self._changed:
            self._linked.remove(cluster)
            self._changed.notify_all()

    @contextmanager
    def call(self) -> Iterator[None]:
        """Surrounds every use of the library. Raises ConnectionError after `close`."""
        with self._changed:
            if self._closed:
                raise ConnectionError("LLM-DataDist is shut down")
            self._under_way += 1
        try:
            yield
        finally:
            with self._changed:
                self._under_way -= 1
                self._last_ended = time.monotonic()
                if self._closing:
                    self._changed.notify_all()

    def wait_for_lull(self, cluster: int, seconds: float) -> None:
        """Wait up to `seconds` for a good time to unlink a cluster: when no call has been made for `LULL_SECONDS`.

        If a new link waits for the cluster, its peer has just answered. Unlinking is then quick, and need not wait.
        """
        deadline = time.monotonic() + seconds
        with self._changed:
            while not self._closing and cluster not in self._wanted:
                now = time.monotonic()
                until = min(deadline, (now if self._under_way else self._last_ended) + LULL_SECONDS)
                if until <= now:
                    return
                self._changed.wait(until - now)

    def close(self, seconds: float) -> bool:
        """Give the links `seconds` to end, and then allow no more calls. Returns whether none is under way."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._linked and not self._under_way, seconds)
            self._closed = True
            return not self._under_way
