"""The proxy's own /metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from vllm_ascend_kv.proxy.callback import CallbackServer
from vllm_ascend_kv.proxy.engines import Health
from vllm_ascend_kv.proxy.fleet import Fleet

PREFIX = "ascend_kv_proxy_"
OUTCOMES = ("paired", "unpaired", "recomputed", "no_prefill", "local", "failed", "refused", "cancelled")


class ProxyMetrics(Collector):
    """Counts requests, and reads the engines' state at each scrape."""

    def __init__(self, fleet: Fleet, callback: CallbackServer) -> None:
        self._fleet = fleet
        self._callback = callback
        self.registry = CollectorRegistry()
        self.requests = Counter(
            PREFIX + "requests",
            "Finished requests; 499 if the client left.",
            ["route", "status"],
            registry=self.registry,
        )
        self.first_byte = Histogram(
            PREFIX + "first_byte_seconds",
            "From a request's arrival to the first byte of its answer.",
            buckets=[0.01 * 2**power for power in range(15)],
            registry=self.registry,
        )
        self.open_requests = Gauge(PREFIX + "open_requests", "Clients' requests in progress.", registry=self.registry)
        self.handoffs = Counter(
            PREFIX + "handoffs",
            "Attempts at requests, by how their hand-off ended.",
            ["outcome"],
            registry=self.registry,
        )
        for outcome in OUTCOMES:
            self.handoffs.labels(outcome)
        self._prompt_tokens = Counter(
            PREFIX + "prompt_tokens",
            "Prompt tokens of answered requests that P was to compute.",
            registry=self.registry,
        )
        self._decode_computed_tokens = Counter(
            PREFIX + "decode_computed_tokens", "Those of them that were left to D.", registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_prompt(self, tokens: int, computed_by_decode: bool) -> None:
        self._prompt_tokens.inc(tokens)
        if computed_by_decode:
            self._decode_computed_tokens.inc(tokens)

    def collect(self) -> Iterator[Metric]:
        labels = ["role", "engine"]
        up = GaugeMetricFamily(PREFIX + "engine_up", "1 if it is healthy and not ejected.", labels=labels)
        load = GaugeMetricFamily(
            PREFIX + "engine_load", "Estimated queued tokens (prefill) or open sequences (decode).", labels=labels
        )
        sent = CounterMetricFamily(PREFIX + "engine_requests", "Requests sent, retries included.", labels=labels)
        for engine in self._fleet.engines:
            values = [engine.role, engine.address]
            up.add_metric(values, engine.health is Health.UP and not engine.ejection.is_active)
            load.add_metric(values, engine.load)
            sent.add_metric(values, engine.requests_sent)
        yield from (up, load, sent)
        yield GaugeMetricFamily(PREFIX + "open_transfers", "Hand-offs in progress.", self._callback.open_transfers)
