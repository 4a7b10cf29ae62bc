"""Every metric that engines export, and a recorder that any thread can use."""

import logging
import threading
from typing import Any, Literal, NamedTuple

PREFIX = "ascend_kv_"
SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metric(NamedTuple):
    """The definition of one Prometheus metric, which has at most one label."""

    kind: Literal["counter", "gauge", "histogram"]
    help: str
    label: str = ""
    initial: tuple[str, ...] = ("",)  # The label's values that are exported from the start, as zero.


class Failure(NamedTuple):
    """Why a load or a save failed."""

    cause: str  # A label of the failures metric, so one of a few fixed words.
    detail: str


_TIERS = ("host", "pool")
_PATHS = ("handoff", *_TIERS)
METRICS = {
    "tokens_total": Metric("counter", "Tokens whose KV was loaded instead of computed.", "path", _PATHS),
    "bytes_total": Metric("counter", "KV bytes loaded, summed over ranks.", "path", _PATHS),
    "transfer_seconds": Metric("histogram", "Time from a load's first read to its end, by rank.", "path", _PATHS),
    "exposed_seconds": Metric("histogram", "Time from P's last layer to the end of the hand-off, by rank."),
    "failures_total": Metric("counter", "Failed loads and saves.", "cause", ("peer_silent",)),
    "misses_total": Metric("counter", "Hand-off requests computed locally because P had no offer for them."),
    "held_blocks": Metric("gauge", "Blocks that P holds for finished prefills."),
    "expired_leases_total": Metric("counter", "Offers and claims that P gave up on."),
    "live_peers": Metric("gauge", "Engines heard from within the last minute.", "role", ("prefill", "decode")),
    "saved_tokens_total": Metric("counter", "Tokens whose KV the store has saved.", "path", _TIERS),
    "dropped_tokens_total": Metric("counter", "Tokens not saved, because the tier was full or failed.", "path", _TIERS),
    "shortened_hits_total": Metric("counter", "Pool hits that were cut short, for lack of room in the host tier."),
    "recently_dropped_tokens": Metric("gauge", "Tokens not saved within the last minute.", "path", _TIERS),
    "pool_up": Metric("gauge", "1 if the pool can be used, else 0. Only an engine with a pool has it.", initial=()),
    "pool_unavailable_steps_total": Metric("counter", "Steps in which a worker went without its pool, over ranks."),
    "pool_written_bytes_total": Metric("counter", "KV bytes written to the pool, summed over ranks."),
    "restored_tokens_total": Metric("counter", "Tokens that the store loaded for preempted requests."),
    "recomputed_tokens_total": Metric("counter", "Tokens that preempted requests had to compute again."),
    "host_blocks": Metric("gauge", "Blocks in the store's host tier."),
}

# "name" or "name:label value" to a number, or to a list of observations. Plain data, since vLLM serialises it.
Samples = dict[str, Any]


def merge(into: Samples, newer: Samples) -> Samples:
    """Add `newer` to `into`: counters sum, observations accumulate, and gauges are replaced."""
    for key, value in newer.items():
        is_gauge = METRICS[key.partition(":")[0]].kind == "gauge"
        into[key] = value if is_gauge or key not in into else into[key] + value
    return into


class Recorder:
    """Collects samples until `take`. Any thread may call it. A gauge must be set by one process only."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._samples: Samples = {}
        self._gauges: dict[str, float] = {}

    def record(self, name: str, value: float = 1, label: str = "") -> None:
        """Add to a counter, set a gauge, or observe a histogram. It never raises, as callers are serving requests."""
        try:
            self._record(name, value, label)
        except Exception:
            logging.getLogger("vllm.ascend_kv").exception("The metric %s could not be recorded", name)

    def _record(self, name: str, value: float, label: str) -> None:
        key = f"{name}:{label}" if label else name
        kind = METRICS[name].kind
        with self._lock:
            if kind == "gauge":
                if self._gauges.get(key) == value:
                    return
                self._gauges[key] = value
            merge(self._samples, {key: [value] if kind == "histogram" else value})

    def take(self) -> Samples:
        with self._lock:
            samples, self._samples = self._samples, {}
        return samples
