"""What Linux's scheduler has counted for engines on this machine."""

import contextlib
import time
from pathlib import Path

import psutil

IDLE_SECONDS = 5


def seconds_waiting(engines):
    """How long the engines' model threads have been runnable without a core."""
    workers = [process for engine in engines for process in _family(engine) if "Worker" in process.name()]
    return sum(_statistics(Path(f"/proc/{worker.pid}"))[1] for worker in workers)


def idle(fleet):
    """Yields each engine's share of a core in percent. It covers every thread of its scheduler and its workers."""
    engines = [(each.name, engine) for each in fleet if not each.contender.spins for engine in each.engines]
    before = [(time.perf_counter(), _seconds_running(engine)) for _, engine in engines]
    time.sleep(IDLE_SECONDS)
    for (name, engine), (start, ran) in zip(engines, before, strict=True):
        yield {"name": name, "percent": 100 * (_seconds_running(engine) - ran) / (time.perf_counter() - start)}


def _seconds_running(engine):
    return sum(_statistics(task)[0] for each in _family(engine) for task in Path(f"/proc/{each.pid}/task").iterdir())


def _family(engine):
    return psutil.Process(engine.pid).children(recursive=True)


def _statistics(task):
    with contextlib.suppress(OSError):
        return [int(nanoseconds) / 1e9 for nanoseconds in (task / "schedstat").read_text().split()[:2]]
    return 0.0, 0.0  # The thread has ended.
