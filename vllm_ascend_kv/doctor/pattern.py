"""Moves a known pattern, in the shapes that KV has, and verifies every byte."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.describing import LayerSpec, describe
from vllm_ascend_kv.memory.device import Buffer, Device, open_device
from vllm_ascend_kv.memory.layout import CacheGroup
from vllm_ascend_kv.memory.plan import Plan, Repeat
from vllm_ascend_kv.options.connectors import HandoffOptions
from vllm_ascend_kv.transport.mover import Endpoint, Mover

BLOCKS, TOKENS, HEADS, HEAD_BYTES = 128, 128, 8, 256
BLOCK_BYTES = TOKENS * HEADS * HEAD_BYTES
CACHE_BYTES = BLOCKS * BLOCK_BYTES
# The bytes in one shuffled unit, how many rows it has, and how much of each row moves.
SHAPES = {
    "256 KiB blocks": (BLOCK_BYTES, 1, BLOCK_BYTES),
    "4 KiB blocks": (4096, 1, 4096),
    "512 B head slices": (BLOCK_BYTES, TOKENS, 2 * HEAD_BYTES),
}
Speeds = dict[str, float]


class WrongBytes(Exception):
    """What arrived differs from the pattern. `pairing.py` recognises this error by its name."""


def pattern() -> NDArray[np.uint8]:
    """No two words are equal and none is zero, so a misplaced or missing one shows."""
    return (np.arange(1, CACHE_BYTES // 4 + 1, dtype=np.uint32) * np.uint32(2654435761)).view(np.uint8)


def _fill(device: Device, buffer: Buffer, content: NDArray[np.uint8]) -> None:
    buffer.tensor.copy_(torch.from_numpy(content))
    device.record_event().synchronize()


def measure(device: Device, move: Callable[[list[Plan]], None], source: int, target: Buffer) -> Speeds:
    """GB/s for each shape, from the pattern at the address `source`."""
    speeds, content = {}, pattern()
    for name, (unit, rows, width) in SHAPES.items():
        order = np.random.default_rng(0).permutation(CACHE_BYTES // unit)
        repeats = (Repeat(rows, unit // rows, unit // rows),) if rows > 1 else ()
        plan = Plan(order * unit, np.sort(order) * unit, np.full_like(order, width), repeats)
        expected = content.reshape(len(order), rows, -1)[order]
        expected[:, :, width:] = 0
        for _ in ("connect", "time"):  # The first pass sets up connections, and the second one's speed is kept.
            _fill(device, target, np.zeros_like(content))
            started = time.perf_counter()
            move([plan.shifted(source, target.region.start)])
            speeds[name] = round(plan.nbytes / (time.perf_counter() - started) / 1e9, 3)
            if wrong := np.count_nonzero(target.tensor.cpu().numpy() != expected.ravel()):
                raise WrongBytes(f"{wrong:,} bytes are wrong after moving {name}")
    return speeds


def copy_locally(device: Device) -> dict[str, Speeds]:
    """The copier's speeds in each direction that the device has."""
    source, target = device.allocate(CACHE_BYTES), device.allocate(CACHE_BYTES)
    directions = {f"within the {device.kind.upper()}": (source, target)}
    if device.kind == "npu":
        host = device.allocate_host(CACHE_BYTES)
        directions |= {"NPU to host": (source, host), "host to NPU": (host, target)}
    speeds = {}
    for name, (start, end) in directions.items():
        _fill(device, start, pattern())
        speeds[name] = measure(device, Copier(device, [start.region, end.region]).copy, start.region.start, end)
    return speeds


def _mover(options: HandoffOptions, host: str, device: Device, cache: Buffer, serves: bool) -> Mover:
    tensor = cache.tensor.view(torch.float16).view(BLOCKS, TOKENS, HEADS, -1)
    layout = describe({"pattern": tensor}, {"pattern": LayerSpec(0, HEADS)}, [CacheGroup(TOKENS)], BLOCKS)
    trust = Trust.from_environment()
    return Mover(options, host, trust, device, [cache.region], [tensor], layout, serves=serves, reads=not serves)


@contextmanager
def serve(options: HandoffOptions, host: str, device_index: int) -> Iterator[tuple[Endpoint, int]]:
    """Hold the pattern for a peer to read, as a prefill worker would. Yields where it is."""
    device = open_device(device_index)
    cache = device.allocate(CACHE_BYTES)
    _fill(device, cache, pattern())
    with closing(_mover(options, host, device, cache, serves=True)) as mover:
        yield mover.endpoint, cache.region.start


@contextmanager
def read(options: HandoffOptions, host: str, device_index: int, peer: Endpoint, address: int) -> Iterator[Speeds]:
    """Read what a peer serves, as a decode worker would."""
    device = open_device(device_index)
    cache = device.allocate(CACHE_BYTES)
    with closing(_mover(options, host, device, cache, serves=False)) as mover:

        def move(plans: list[Plan]) -> None:
            ended: Future[Exception | None] = Future()
            mover.read(peer, plans, ended.set_result)
            if error := ended.result():
                raise error

        yield measure(device, move, address, cache)
