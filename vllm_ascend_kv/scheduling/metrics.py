"""Puts the pause counters on vLLM's /metrics, with or without a connector.

The scheduler runs in another process than the API server, and vLLM carries only its own and a connector's figures
between the two. With one API server, each scheduler therefore keeps its counts in a small file, which a collector in
the server reads. With several, vLLM collects only from PROMETHEUS_MULTIPROC_DIR, where ordinary counters write.
"""

import atexit
import functools
import importlib
import json
import mmap
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import REGISTRY, Counter
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

COUNTERS = {
    "ascend_kv_pauses_total": "Times that a request was left out of the batch while it kept its blocks.",
    "ascend_kv_paused_seconds_total": "Time that requests have spent paused, summed over requests.",
}
_LABELS = ("model_name", "engine")
_FOLDER = "_ASCEND_KV_PAUSE_METRICS"  # The variable that tells the API server's child processes where to write.
_COUNTS = struct.Struct("dd")  # A file starts with the values of `COUNTERS`. The labels' values follow, as JSON.


def export() -> bool:
    """Collect what this process and its children count. Returns False in those children, and on a second call."""
    if _FOLDER in os.environ:
        return False
    folder = os.environ[_FOLDER] = tempfile.mkdtemp(prefix="ascend-kv-pauses-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    REGISTRY.register(_CountFileCollector(Path(folder)))
    return True


class PauseCounters:
    """One scheduler's counts of pauses and of paused time. Only the scheduler's thread may use it."""

    def __init__(self, model_name: str, engine: int) -> None:
        export()
        labels = (model_name, str(engine))
        shared_folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        self._series = _multiprocess_series(shared_folder, labels) if shared_folder else []
        self._file = None if shared_folder else _CountFile(os.environ[_FOLDER], labels)

    def add(self, pauses: int, seconds: float) -> None:
        if self._file:
            self._file.add(pauses, seconds)
        else:
            for series, amount in zip(self._series, (pauses, seconds), strict=True):
                series.inc(amount)


class _CountFile:
    """The file in which one scheduler keeps its counts. It is memory-mapped, so a step makes no system call."""

    def __init__(self, folder: str, labels: tuple[str, str]) -> None:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_COUNTS.pack(0, 0) + json.dumps(labels).encode())
            file.flush()
            self._memory = mmap.mmap(file.fileno(), _COUNTS.size)
        os.rename(file.name, f"{file.name}.counts")  # The collector must not see the file before it is complete.

    def add(self, pauses: int, seconds: float) -> None:
        earlier_pauses, earlier_seconds = _COUNTS.unpack(self._memory)
        self._memory[:] = _COUNTS.pack(earlier_pauses + pauses, earlier_seconds + seconds)


class _CountFileCollector(Collector):
    """Reads every `_CountFile` of a folder when the API server's /metrics is scraped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> Iterator[CounterMetricFamily]:
        counts: dict[tuple[str, ...], list[tuple[float, ...]]] = {}
        for path in self._folder.glob("*.counts"):
            data = path.read_bytes()
            counts.setdefault(tuple(json.loads(data[_COUNTS.size :])), []).append(_COUNTS.unpack_from(data))
        if not counts:
            return
        for index, (name, help_text) in enumerate(COUNTERS.items()):
            family = CounterMetricFamily(name, help_text, labels=_LABELS)
            for labels, rows in counts.items():
                family.add_metric(labels, sum(row[index] for row in rows))
            yield family


@functools.cache
def _multiprocess_series(folder: str, labels: tuple[str, str]) -> list[Counter]:
    """Ordinary counters that write to `folder`, which is PROMETHEUS_MULTIPROC_DIR."""

    def create(kind: type[Counter]) -> list[Counter]:
        return [kind(name, text, _LABELS, registry=None).labels(*labels) for name, text in COUNTERS.items()]

    series = create(Counter)
    # prometheus_client turns its multiprocess mode on only as it is imported. vLLM imports it before it sets the
    # variable, so in an engine that vLLM then forks, counters stay in memory and this process gets no file.
    if not any(Path(folder).glob(f"*_{os.getpid()}.db")):
        series = create(_counter_from_a_new_import())
    return series


def _counter_from_a_new_import() -> type[Counter]:
    """`Counter` from a second copy of prometheus_client, which sees today's environment. Others keep the first copy."""
    first = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "prometheus_client"}
    try:
        return importlib.import_module("prometheus_client").Counter
    finally:
        sys.modules.update(first)
