"""Movers with known bytes in their caches, in this process or in one that can be frozen and killed."""

import heapq
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support.npu.devices import emulated
from tests.support.npu.stand_in import stand_in_npu
from tests.support.transport import hccl, llm_datadist, mooncake_ascend
from vllm_ascend_kv.control.channel import Channel
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.memory.describing import LayerSpec, describe
from vllm_ascend_kv.memory.device import device_of, npu_count, open_device
from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.options.connectors import HandoffOptions, parse_options
from vllm_ascend_kv.transport import mooncake_engine
from vllm_ascend_kv.transport.backends import hccl_group as pair
from vllm_ascend_kv.transport.mover import Mover

LAYERS, BLOCKS, PAGE = 4, 64, 64 << 10
TENSOR = BLOCKS * PAGE
CACHE = 2 * LAYERS * TENSOR
PATIENCE = 120
SHORT_TIMEOUT = 3
SHORT_CARD = {"HCCL_RDMA_TIMEOUT": "14"}  # Retries for 0.54 s, so that a transfer is given 3.54 s.
_LINK_VARIABLES = (
    "ASCEND_LOCAL_COMM_RES",
    "ASCEND_TRANSFER_TIMEOUT",
    "MC_TRANSFER_TIMEOUT",
    "HCCL_RDMA_TIMEOUT",
    "HCCL_RDMA_RETRY_CNT",
)

# Each is TRANSPORT/DEVICE. `datadist` is the stand-in, except on "npu".
SETUPS = [
    *(pytest.param(f"{name}/cpu") for name in ("mooncake", "hccl")),
    *(emulated(f"{name}/stand-in") for name in ("mooncake", "hccl", "datadist")),
    *(pytest.param(f"{name}/npu", marks=pytest.mark.npu) for name in ("mooncake", "hccl", "datadist")),
]


@contextmanager
def _modules(replacements):
    """Unlike `patch.dict`, leaves alone the modules that are imported meanwhile."""
    with pytest.MonkeyPatch.context() as patcher:
        for name, module in replacements.items():
            patcher.setitem(sys.modules, name, module)
        yield


@contextmanager
def device_for(setup, short_timeouts=False, npu_index=0, environment=None):
    """A stand-in sees `environment`, and none of the Ascend variables that an earlier engine has left behind."""
    with ExitStack() as stack:
        if setup.endswith("/npu"):
            if npu_count() < 2:
                pytest.skip("needs torch-npu and two Ascend NPUs")
            stack.enter_context(patch.dict(mooncake_engine._engines, clear=True))
            yield open_device(npu_index)
            return
        if short_timeouts:
            stack.enter_context(patch.object(pair, "TIMEOUT_SECONDS", SHORT_TIMEOUT))
            stack.enter_context(patch.object(llm_datadist, "DISCONNECT_SECONDS", 1))
        if setup.endswith("/cpu"):
            os.environ.update(environment or {})  # Only a `PeerProcess` passes one.
            yield device_of(torch.device("cpu"))
            return
        libraries = {"llm_datadist": llm_datadist, "mooncake.engine": mooncake_ascend}
        stack.enter_context(stand_in_npu(npu_index))
        stack.enter_context(_modules(libraries))
        if setup.startswith("hccl"):
            hccl.load_hccl()
        stack.enter_context(patch.dict(mooncake_engine._engines, clear=True))
        stack.enter_context(patch.dict(os.environ))
        for name in _LINK_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update((SHORT_CARD if short_timeouts else {}) | (environment or {}))
        yield open_device(npu_index)


@contextmanager
def unreliable_channels(seed):
    """Loses, repeats, delays and reorders this process's control messages."""
    rng, send, late, order = random.Random(seed), Channel.send, [], itertools.count()
    stopped, lock = threading.Event(), threading.Lock()

    def send_badly(*arguments):
        with lock:
            for _ in range(rng.choices((0, 1, 2), (1, 7, 2))[0]):
                heapq.heappush(late, (time.monotonic() + rng.choice((0, 0, 0, 0.01, 0.1)), next(order), arguments))

    def deliver():
        while not stopped.wait(0.002):
            with lock:
                while late and late[0][0] <= time.monotonic():
                    send(*heapq.heappop(late)[2])

    threading.Thread(target=deliver, daemon=True).start()
    with patch.object(Channel, "send", send_badly):
        try:
            yield
        finally:
            stopped.set()


@cache
def known_bytes(seed):
    return np.random.default_rng(seed).integers(1 << 63, size=CACHE // 8).view(np.uint8)


class Side:
    """A mover and its cache, which holds zeros unless there is a seed."""

    def __init__(self, setup, device, seed=None, serves=False, reads=True, **options):
        self.buffer = device.allocate(CACHE)
        self.start, self.seed = self.buffer.region.start, seed
        self.buffer.tensor.zero_() if seed is None else self.buffer.tensor.copy_(torch.from_numpy(known_bytes(seed)))
        device.record_event().synchronize()
        tensors = self.buffer.tensor.view(torch.float16).view(LAYERS, 2, BLOCKS, 64, 4, 128)
        caches = {f"layer.{index}": tuple(layer) for index, layer in enumerate(tensors)}
        layout = describe(caches, dict.fromkeys(caches, LayerSpec(0, heads=4)), [CacheGroup(64)], BLOCKS)
        parsed = parse_options(HandoffOptions, {"transport": setup.split("/")[0], **options})
        memory = [self.buffer.region], [self.buffer.tensor], layout
        self._open = partial(Mover, parsed, "127.0.0.1", Trust("secret"), device, *memory, serves=serves, reads=reads)
        self.mover = self._open()
        self.endpoint = self.mover.endpoint
        self.description = SimpleNamespace(endpoint=self.endpoint, start=self.start)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.mover.close()

    def read(self, peer, plans):
        """Plans hold offsets. The future's result is the error or None; reporting twice logs an exception."""
        future = Future()
        plans = [plan.shifted(peer.start, self.start) for plan in plans]
        future.read = self.mover.read(peer.endpoint, plans, future.set_result)
        return future

    def reopen(self):
        """As a worker does when it sleeps and wakes. Returns the new endpoint."""
        self.mover.close()
        self.mover = self._open()
        self.endpoint = self.mover.endpoint
        return self.endpoint

    def bytes(self):
        return self.buffer.tensor.cpu().numpy()

    def holds(self, peer, plans):
        """Whether the cache holds what these plans read, and zeros everywhere else."""
        return np.array_equal(self.bytes(), apply(plans, known_bytes(peer.seed), np.zeros(CACHE, np.uint8)))

    def slots_in_use(self):
        return self.mover._staging.outgoing.in_use + self.mover._staging.incoming.in_use


def apply(plans, source, target):
    for plan in plans:
        for steps in itertools.product(*(range(repeat.count) for repeat in plan.repeats)):
            theirs = plan.source + sum(step * r.source_stride for step, r in zip(steps, plan.repeats, strict=True))
            ours = plan.target + sum(step * r.target_stride for step, r in zip(steps, plan.repeats, strict=True))
            for start, to, length in zip(theirs.tolist(), ours.tolist(), plan.length.tolist(), strict=True):
                target[to : to + length] = source[start : start + length]
    return target


def shuffled(run_bytes, total, at=0, seed=0):
    """Moves the runs between `at` and `at + total` to other places in that range."""
    rng, count = np.random.default_rng(seed), total // run_bytes
    source, target = (at + rng.permutation(count) * run_bytes for _ in range(2))
    return Plan(source, target, np.full(count, run_bytes))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def _serve(pipe, setup, seed, unreliable, short_timeouts, environment, options):
    torch.set_num_threads(1)
    with ExitStack() as stack:
        device = stack.enter_context(device_for(setup, short_timeouts, npu_index=1, environment=environment))
        if unreliable:
            stack.enter_context(unreliable_channels(seed))
        side = stack.enter_context(Side(setup, device, seed, **{"serves": True, "reads": False, **options}))
        pipe.send(side.description)
        while request := pipe.recv():
            name, *arguments = request
            result = getattr(side, name)(*arguments)
            pipe.send(repr(result.result(PATIENCE)) if isinstance(result, Future) else result)
    pipe.send("no rule was broken")


class PeerProcess:
    """A serving `Side` in a process of its own."""

    def __init__(self, setup, seed=1, unreliable=False, short_timeouts=False, environment=None, **options):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pipe, theirs = context.Pipe()
        arguments = theirs, setup, seed, unreliable, short_timeouts, environment, options
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.seed = seed
        self.description = self.answer()
        self.endpoint, self.start = self.description.endpoint, self.description.start

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        try:
            if error_type is None and self._process.is_alive():
                self.thaw()
                self._pipe.send(None)
                assert self.answer() == "no rule was broken"
        finally:
            self.kill()

    def ask(self, method, *arguments):
        self._pipe.send((method, *arguments))
        return self

    def answer(self):
        assert self._pipe.poll(PATIENCE)
        return self._pipe.recv()

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        eventually(self._is_stopped)

    def _is_stopped(self):
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/stat")
        return all(stat.read_text().rpartition(") ")[2].startswith("T") for stat in threads)

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()
