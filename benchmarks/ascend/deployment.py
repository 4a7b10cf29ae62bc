"""A P and a D of one contender, and one timed hand-off between them."""

import contextlib
import itertools
import json
import os
import socket
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.ascend.engines.metaserver import Metaserver
from benchmarks.ascend.engines.process import Failed, Remote, TooSlow

START_SECONDS = 600
SETTLE_SECONDS = 0.02  # For the messages that a real prefill's first layers would hide.
_PREFILL, _DECODE = {"do_remote_decode": True, "do_remote_prefill": False}, {"do_remote_prefill": True}
_numbers = itertools.count()


@dataclass(frozen=True)
class Run:
    """One hand-off of a load. What a rank has used is that of the busiest, for each request."""

    ms: float  # From P's last layer until D has all of it.
    host_cpu_ms: float
    model_thread_ms: float
    device_tasks: float
    link_ms: float
    link_runs: int
    core_wait_ms: float  # Of all ranks' threads together.


def _free_ports(count):
    """The first of so many in a row, below the range that the kernel gives to connections."""
    for first in range(21000 + os.getpid() % 1000 * 8, 32000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise Failed("found no free ports")


def _engine(is_dense, folder, *arguments):
    from benchmarks.ascend.engines import dense_cache  # Only a prepared process can import these.
    from benchmarks.ascend.engines.engine import Engine

    if is_dense:
        dense_cache.install()
    os.chdir(folder)  # vllm-ascend writes into the current folder.
    return Engine(folder, *arguments)


class Deployment:
    """Its engines see `link` when they start."""

    def __init__(self, contender, case, link, board):
        self.contender, self._case, self._board = contender, case, board
        self._resources = contextlib.ExitStack()
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for name, content in case.files().items():
            Path(folder, name).write_text(json.dumps(content))
        os.environ["ASCEND_LOCAL_COMM_RES"] = link.mode
        board.reset()
        board.begin(link)
        port, engines, is_dense = _free_ports(8), [], case.is_dense or contender.needs_dense_cache
        for role, ranks, offset in (("kv_producer", case.prefill_ranks, 0), ("kv_consumer", 1, 4)):
            config = contender.kv_config(role, case.prefill_ranks, port + offset)
            engines.append(
                Remote(partial(_engine, is_dense, folder, case, ranks, config, f"file://{folder}/{role}", board))
            )
            self._resources.callback(engines[-1].close)
        self._p, self._d = engines

    def close(self):
        self._resources.close()

    def run(self, load, link, limit):
        """Raises `TooSlow` after `limit` seconds. After any `Failed`, the deployment is good only for closing."""
        names = [f"cmpl-{next(_numbers)}" for _ in range(load.requests)]
        for engine in (self._p, self._d):
            engine.send("begin", load, names)
        for engine in (self._p, self._d):
            engine.receive(START_SECONDS)
        self._board.begin(link)
        self._deadline = time.monotonic() + limit + self._case.layers * load.pace
        (self._layerwise if self.contender.layerwise else self._pull)(load)
        for engine in (self._p, self._d):
            self._receive(engine)  # It is idle. A connector's threads may have worked on until the other is, too.
        ranks = []
        for engine in (self._p, self._d):
            engine.send("usage")
            ranks += self._receive(engine)
        state, needed = self._board.state, load.requests * self._case.request_bytes(load.tokens - 1)
        needed //= 1 + self._case.is_c8  # A contender may quantise before the link.
        if state.bytes < needed:
            raise Failed(f"the link carried {state.bytes} bytes of {needed}")
        return Run(
            1000 * (ranks[-1].loaded_at - state.start - self._case.layers * load.pace),
            1000 * max(rank.host_seconds for rank in ranks) / load.requests,
            1000 * max(rank.model_thread_seconds for rank in ranks) / load.requests,
            max(rank.device_tasks for rank in ranks) / load.requests,
            1000 * state.busy_seconds,
            state.runs,
            1000 * sum(rank.core_wait_seconds for rank in ranks),
        )

    def _receive(self, engine):
        return engine.receive(self._deadline - time.monotonic(), watching=(self._p, self._d))

    def _pull(self, load):
        self._p.send("serve", [_PREFILL] * load.requests)
        self._start_layers()
        self._d.send("serve", self._receive(self._p))
        self._await_loading()
        self._receive(self._d)

    def _layerwise(self, load):
        with Metaserver(load.requests) as metaserver:
            self._d.send("serve", [_DECODE | {"metaserver": url} for url in metaserver.urls])
            self._p.send("serve", metaserver.collect(self._deadline - time.monotonic()))
            self._await_loading()
            self._start_layers()
            self._receive(self._p)
            self._receive(self._d)
            metaserver.answer()

    def _await_loading(self):
        if self._receive(self._d) is not None:
            raise Failed("D did not load the requests")

    def _start_layers(self):
        for _ in range(self._case.prefill_ranks):
            while not self._board.arrived.acquire(timeout=0.1):
                with contextlib.suppress(TooSlow):
                    self._p.receive(0)  # Raises what P has died of.
                if time.monotonic() > self._deadline:
                    raise TooSlow("P did not begin its prefill")
        self._board.state.start = time.monotonic() + SETTLE_SECONDS
        for _ in range(self._case.prefill_ranks):
            self._board.released.release()
