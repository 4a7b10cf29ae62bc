"""The store's gauges that must stay true while an engine is idle.

vLLM carries an engine's samples only with its steps. So the API server keeps these gauges, and probes the pool itself.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Protocol

from vllm_ascend_kv.metrics import METRICS, Samples
from vllm_ascend_kv.store.pool.master import master_answers

REFRESH_SECONDS = 2.0
DROP_WINDOW_SECONDS = 60.0
# A worker can lack the pool although its master answers. It says so in each step, and that is believed for this long.
COMPLAINT_SECONDS = 10.0


class Gauge(Protocol):
    """One series of a Prometheus gauge."""

    def set(self, value: float) -> None: ...


class StoreHealth:
    """Sets `pool_up`, if there is a `master`, and `recently_dropped_tokens`.

    `gauge` gives the series of a name, a label and an engine. One thread calls `observe`, and the thread that `start`
    starts calls `refresh`.
    """

    def __init__(
        self,
        master: str | None,
        engines: list[int],
        gauge: Callable[[str, str, int], Gauge],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._master, self._engines, self._gauge, self._clock = master, engines, gauge, clock
        self._tiers = METRICS["recently_dropped_tokens"].initial
        self._drops: deque[tuple[float, int, str, int]] = deque()  # When, which engine and tier, and how many tokens.
        self._complained_at: dict[int, float] = {}
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="kv-health", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def observe(self, samples: Samples, engine: int) -> None:
        if samples.get("pool_unavailable_steps_total"):
            self._complained_at[engine] = self._clock()
        for tier in self._tiers:
            if tokens := samples.get(f"dropped_tokens_total:{tier}"):
                self._drops.append((self._clock(), engine, tier, tokens))

    def refresh(self) -> None:
        answers = self._master is not None and master_answers(self._master)
        now = self._clock()
        while self._drops and self._drops[0][0] < now - DROP_WINDOW_SECONDS:
            self._drops.popleft()
        dropped: Counter[tuple[int, str]] = Counter()
        for _, engine, tier, tokens in self._drops.copy():
            dropped[engine, tier] += tokens
        for engine in self._engines:
            for tier in self._tiers:
                self._gauge("recently_dropped_tokens", tier, engine).set(dropped[engine, tier])
            if self._master is not None:
                complains = now - self._complained_at.get(engine, float("-inf")) < COMPLAINT_SECONDS
                self._gauge("pool_up", "", engine).set(int(answers and not complains))

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self.refresh()
            except Exception:
                logging.getLogger("vllm.ascend_kv").exception("The store's gauges could not be refreshed")
            self._stopped.wait(REFRESH_SECONDS)
