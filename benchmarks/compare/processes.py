"""What Linux's scheduler has counted for engines on this machine."""

import contextlib
import os
import time
from pathlib import Path

import psutil

IDLE_SECONDS = 2


def seconds_waiting(engines):
    """How long the engines' model threads have been runnable without a core."""
    return sum(_statistics(Path(f"/proc/{each.pid}"))[1] for engine in engines for each in _family(engine))


def demote_spinning_threads(engines):
    """A large host has a core to spare for each. Here they would take the model's, so they get only idle time."""
    before = {task: sum(_statistics(task)) for engine in engines for task in _threads(engine)}
    time.sleep(0.5)
    for task, seconds in before.items():
        if sum(_statistics(task)) - seconds > 0.4:
            os.setpriority(os.PRIO_PROCESS, int(task.name), 19)


def idle(fleet):
    """Yields each engine's share of a core in percent. It covers its scheduler's and workers' threads but Gloo's."""
    for deployment in fleet:
        with deployment.turn():
            before = [(engine, time.perf_counter(), _seconds_running(engine)) for engine in deployment.engines]
            time.sleep(IDLE_SECONDS)
            shares = [(_seconds_running(engine) - ran) / (time.perf_counter() - start) for engine, start, ran in before]
        yield from ({"name": deployment.name, "percent": 100 * share} for share in shares)


def _seconds_running(engine):
    return sum(_statistics(task)[0] for task in _threads(engine) if "gloo" not in (task / "comm").read_text())


def _threads(engine):
    return [task for each in _family(engine) for task in Path(f"/proc/{each.pid}/task").iterdir()]


def _family(engine):
    return psutil.Process(engine.pid).children(recursive=True)


def _statistics(task):
    with contextlib.suppress(OSError):
        return [int(nanoseconds) / 1e9 for nanoseconds in (task / "schedstat").read_text().split()[:2]]
    return 0.0, 0.0  # The thread has ended.
