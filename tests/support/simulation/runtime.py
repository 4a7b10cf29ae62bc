"""Runs real engines' connectors on a simulated clock: their sockets, threads and transport become ordered events.

Everything above those is real: vLLM's scheduler, both halves of every connector, and the bytes in the caches.
"""

import ctypes
import functools
import itertools
import time
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from tests.support.simulation.world import World
from vllm_ascend_kv.connectors.handoff import scheduler as handoff_scheduler
from vllm_ascend_kv.connectors.handoff import worker as handoff_worker
from vllm_ascend_kv.connectors.store import worker as store_worker
from vllm_ascend_kv.control.channel import TICK_SECONDS, Peer
from vllm_ascend_kv.handoff import layer_watcher
from vllm_ascend_kv.memory.cutting import RunBatch, split_entries
from vllm_ascend_kv.transport.messages import Endpoint
from vllm_ascend_kv.transport.mover import ReadError


class Injected(Exception):
    """The fault that a schedule plants in a background job."""


class Host:
    """The processes of one engine, which freeze and die together."""

    def __init__(self, name):
        self.name, self.stopped_until = name, 0.0
        self.failing_jobs = 0  # So many of its next background jobs raise.

    def __repr__(self):
        return self.name

    @property
    def dead(self):
        return self.stopped_until == float("inf")

    def maybe_fail(self):
        if self.failing_jobs:
            self.failing_jobs -= 1
            raise Injected


class Runtime(World):
    """Whatever is created while `host` is set belongs to that host."""

    def __init__(self, seed, trace=None):
        super().__init__(seed, trace)
        self.host = None
        self.channels = {}
        self.on_register = None
        self._ports = itertools.count(1)

    def new_peer(self):
        return Peer(f"127.0.0.1:{next(self._ports)}", "boot")

    @contextmanager
    def installed(self):
        def bound(cls):
            return functools.partial(cls, self)

        replacements = [
            (time, {"monotonic": lambda: self.now}),
            (
                handoff_scheduler,
                {"Channel": bound(Channel), "CallbackClient": bound(CallbackClient), "listed": nullcontext},
            ),
            (handoff_worker, {"Channel": bound(Channel), "Mover": bound(Mover), "LayerWatcher": bound(LayerWatcher)}),
            (handoff_worker, {"IDLE_WAIT_SECONDS": 0}),
            (store_worker, {"DaemonExecutor": bound(DaemonExecutor), "IDLE_SECONDS": 0}),
        ]
        with ExitStack() as stack:
            for module, names in replacements:
                stack.enter_context(patch.multiple(module, **names))
            yield self


class Channel:
    """Loses and delays messages as the weather says, and like the real one survives a handler's exception."""

    def __init__(self, runtime, *_):
        self._runtime, self._host, self.me = runtime, runtime.host, runtime.new_peer()
        runtime.channels[self.me] = self

    def start(self, on_message, on_tick):
        self._on_message, self._on_tick = on_message, on_tick
        self._tick()

    def _tick(self):
        self._on_tick()
        self._runtime.after(TICK_SECONDS, self._host, self._tick)

    def send(self, peer, message):
        runtime, recipient = self._runtime, self._runtime.channels[peer]
        for _ in range(
            0 if runtime.chance(runtime.weather.loss) else 1 + bool(runtime.chance(runtime.weather.duplication))
        ):
            runtime.after(runtime.latency(), recipient._host, recipient.deliver, self.me, message)

    def deliver(self, sender, message):
        try:
            self._host.maybe_fail()
            self._on_message(sender, message)
        except Injected:
            pass

    def close(self):
        pass


class CallbackClient:
    """Carries registrations to the simulated proxy and its answers back, each after a delay."""

    def __init__(self, runtime, *time_limits):
        self._runtime, self._host = runtime, runtime.host

    def register(self, url, role, ticket, answered, pending=lambda: None):
        runtime = self._runtime

        def reply(outcome):
            runtime.after(runtime.latency(), self._host, *((pending,) if outcome is None else (answered, outcome)))

        runtime.after(runtime.latency(), None, runtime.on_register, role, ticket, reply)

    def report(self, url, setback):
        pass

    def close(self):
        pass


class Mover:
    """A read takes its bytes at one time and lands them at a later one, cancelled or not."""

    def __init__(self, runtime, *_, **__):
        self._runtime, self._host = runtime, runtime.host
        control = Channel(runtime).me
        self.endpoint = Endpoint("simulated", control, control.address, 4096)

    def read(self, endpoint, plans, done):
        self._host.maybe_fail()
        read, runtime = SimpleNamespace(error=None), self._runtime
        read.cancel = lambda: setattr(read, "error", read.error or ReadError("cancelled"))
        runs = [
            run for plan in plans for run in zip(*RunBatch.of(split_entries(plan, int(plan.length.max()))), strict=True)
        ]

        def take():
            if runtime.channels[endpoint.control]._host.dead or runtime.chance(runtime.weather.read_error):
                read.error = read.error or ReadError("transport")
            data = [bytes(size) if read.error else ctypes.string_at(source, size) for source, _, size in runs]
            runtime.after(runtime.latency(0.03), self._host, land, data)

        def land(data):
            for (_, target, size), taken in zip(runs, data, strict=True):
                ctypes.memmove(target, taken, size)
            done(read.error)

        runtime.after(runtime.latency(0.03), None, take)
        return read

    def close(self):
        pass


class LayerWatcher(layer_watcher.LayerWatcher):
    """The real watcher, whose jobs run as simulated events instead of on a thread."""

    def __init__(self, runtime, *arguments):
        self._host = host = runtime.host
        with patch.object(layer_watcher.threading, "Thread"):
            super().__init__(*arguments)
        self._wake = SimpleNamespace(set=lambda: runtime.after(runtime.latency(0.01), host, self._do_jobs))

    def _do(self, job):
        self._host.maybe_fail()
        super()._do(job)

    def close(self):
        pass


class DaemonExecutor:
    """Calls run in order: some time later, or when the model thread waits for one."""

    def __init__(self, runtime, *_, **__):
        self._runtime, self._host, self._calls = runtime, runtime.host, deque()

    def submit(self, call):
        future = Future()
        result = future.result
        future.result = lambda: self._run_until(future) or result()
        self._calls.append((future, call))
        self._runtime.after(self._runtime.latency(0.1), self._host, self._run_until, future)
        return future

    def _run_until(self, last):
        while not last.done():
            future, call = self._calls.popleft()
            try:
                self._host.maybe_fail()
                future.set_result(call())
            except Injected as error:
                future.set_exception(error)

    def close(self):
        pass
