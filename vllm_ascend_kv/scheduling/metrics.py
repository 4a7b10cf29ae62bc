"""Puts the pause counters on vLLM's /metrics, with or without a connector.

The scheduler runs in another process than the API server, and vLLM carries only its own and a connector's figures
between the two. So the counters live in a file in prometheus_client's multiprocess format, which the server collects.
"""

import atexit
import os
import shutil
import tempfile

from prometheus_client import REGISTRY
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

_FOLDER = "_ASCEND_KV_PAUSE_METRICS"  # tells child processes where to write
COUNTERS = {
    "ascend_kv_pauses_total": "Times that a request was left out of the batch while it kept its blocks.",
    "ascend_kv_paused_seconds_total": "Time that requests have spent paused, summed over requests.",
}


def export() -> bool:
    """Collect what this process's children count. False in those children, and on a second call."""
    if _FOLDER in os.environ:
        return False
    folder = os.environ[_FOLDER] = tempfile.mkdtemp(prefix="ascend-kv-pauses-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    MultiProcessCollector(REGISTRY, folder)
    return True


class PauseCounters:
    def __init__(self, model_name: str, engine: int) -> None:
        export()
        # With several API servers, vLLM collects from a folder of its own and from nowhere else.
        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ[_FOLDER]
        self._file = MmapedDict(os.path.join(folder, f"counter_pauses{os.getpid()}.db"))
        self._keys = [
            mmap_key(name.removesuffix("_total"), name, ["model_name", "engine"], [model_name, str(engine)], help_text)
            for name, help_text in COUNTERS.items()
        ]
        self.add(0, 0)

    def add(self, pauses: int, seconds: float) -> None:
        for key, amount in zip(self._keys, (pauses, seconds), strict=True):
            self._file.write_value(key, self._file.read_value(key)[0] + amount, 0)
