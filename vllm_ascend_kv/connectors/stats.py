"""Carries a recorder's samples through vLLM to its /metrics and its log line."""

from __future__ import annotations

import logging
import weakref
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from vllm_ascend_kv.engine_info import INFO_METRIC, EngineInfo
from vllm_ascend_kv.metrics import METRICS, PREFIX, SECONDS_BUCKETS, Samples, merge
from vllm_ascend_kv.options.connectors import store_options
from vllm_ascend_kv.options.mooncake_json import pool_settings
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.store.health import StoreHealth

if TYPE_CHECKING:
    from vllm.config import VllmConfig


_KINDS: dict[str, tuple[type, dict[str, Any]]] = {
    "counter": (Counter, {}),
    "gauge": (Gauge, {"multiprocess_mode": "mostrecent"}),
    "histogram": (Histogram, {"buckets": SECONDS_BUCKETS}),
}
# Every API server of an engine sets the gauges of `StoreHealth`, but only one may hear from the engine.
_OVER_API_SERVERS = {"pool_up": "livemin", "recently_dropped_tokens": "livesum"}
# Prometheus metrics by name. They are made once, since a `MultiConnector` can hold two of our connectors.
_families: dict[str, Any] = {}


@dataclass
class ConnectorStats(KVConnectorStats):
    """A recorder's samples, in the form in which vLLM merges them and carries them to the API server."""

    data: Samples

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: ConnectorStats) -> ConnectorStats:
        # A copy, because vLLM gives the same dictionary to the log line and to Prometheus.
        self.data = merge(dict(self.data), other.data)
        return self

    def reduce(self) -> dict[str, int | float]:
        return {
            PREFIX + key: round(sum(value) / len(value), 4) if isinstance(value, list) else value
            for key, value in sorted(self.data.items())
        }

    def is_empty(self) -> bool:
        return not self.data


def _pool_master(vllm_config: VllmConfig) -> str | None:
    try:
        settings = pool_settings(store_options(vllm_config.kv_transfer_config))
    except OptionError as error:  # An API server on a host without engines may lack their mooncake.json.
        logging.getLogger("vllm.ascend_kv").warning("%spool_up is not exported: %s", PREFIX, error)
        return None
    return settings.master_server_address if settings else None


def _series(labelvalues: dict[int, list[object]], name: str, label: str, engine: int) -> Any:
    return _families[name].labels(*labelvalues[engine], *([label] if label else []))


class PromMetrics(KVConnectorPromMetrics):
    """Our series on the API server's /metrics."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        labelvalues: dict[int, list[object]],
        info: EngineInfo,
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, labelvalues)
        for name, metric in METRICS.items():
            if name not in _families:
                cls, settings = _KINDS[metric.kind]
                if name in _OVER_API_SERVERS:
                    settings = {"multiprocess_mode": _OVER_API_SERVERS[name]}
                labels = [*labelnames, metric.label] if metric.label else labelnames
                _families[name] = metric_types[cls](PREFIX + name, metric.help, labelnames=labels, **settings)
            for engine in labelvalues:
                for label in metric.initial:
                    _series(labelvalues, name, label, engine)
        if INFO_METRIC not in _families:
            _families[INFO_METRIC] = metric_types[Gauge](
                INFO_METRIC, "What this engine is.", labelnames=EngineInfo._fields, **_KINDS["gauge"][1]
            )
        _families[INFO_METRIC].labels(*info).set(1)
        self._health: StoreHealth | None = None
        if info.connector == "store":
            gauge = partial(_series, labelvalues)  # Not a method, or the thread would keep this object alive.
            self._health = StoreHealth(_pool_master(vllm_config), list(labelvalues), gauge)
            self._health.start()
            weakref.finalize(self, self._health.stop)

    def observe(self, transfer_stats_data: Samples, engine_idx: int = 0) -> None:
        try:
            self._observe(transfer_stats_data, engine_idx)
        except Exception:  # If it reached vLLM, that would end every request and the API server.
            logging.getLogger("vllm.ascend_kv").exception("KV metrics could not be exported")

    def _observe(self, samples: Samples, engine_idx: int) -> None:
        if self._health:
            self._health.observe(samples, engine_idx)
        for key, value in samples.items():
            name, _, label = key.partition(":")
            series = _series(self.per_engine_labelvalues, name, label, engine_idx)
            if METRICS[name].kind == "counter":
                series.inc(value)
            elif METRICS[name].kind == "gauge":
                series.set(value)
            else:
                for observation in value:
                    series.observe(observation)
