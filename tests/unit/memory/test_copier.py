import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.npu.devices import HARDWARE, device_named, emulated
from vllm_ascend_kv.memory.copier import BOUNCE_BYTES, Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.plan import ALIGNMENT, Plan, Region, Repeat

SIZE = 1 << 18
PLACES = ["device", "host"]


@pytest.fixture(scope="module", params=["cpu", emulated("stand-in"), emulated("stand-in-old-cann"), HARDWARE])
def device(request):
    with device_named(request.param) as device:
        yield device


def allocate(device, place, nbytes=SIZE, seed=None):
    """Zeros, or random bytes if there is a seed."""
    buffer = device.allocate(nbytes) if place == "device" else device.allocate_host(nbytes)
    content = bytes(nbytes) if seed is None else np.random.default_rng(seed).bytes(nbytes)
    buffer.tensor.copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    device.record_event().synchronize()
    return buffer


def read(buffer):
    return buffer.tensor.cpu().numpy()


def byte_offsets(plan):
    """Every byte's source and target, in packing order."""
    sources, targets = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for source, target, length in zip(plan.source, plan.target, plan.length, strict=True):
        for index in itertools.product(*(range(repeat.count) for repeat in plan.repeats)):
            steps = list(zip(index, plan.repeats, strict=True))
            sources.append(source + sum(i * repeat.source_stride for i, repeat in steps) + np.arange(length))
            targets.append(target + sum(i * repeat.target_stride for i, repeat in steps) + np.arange(length))
    return np.concatenate(sources), np.concatenate(targets)


@st.composite
def plans(draw):
    """Offsets into two buffers of SIZE bytes. Sources may overlap or run backwards; targets never overlap."""
    unit = draw(st.sampled_from([1, 4, 32]))
    length = unit * draw(st.integers(0, 9))
    repeats, span = [], length
    for _ in range(draw(st.integers(0, 4))):
        count, stride = draw(st.integers(0, 3)), span + unit * draw(st.integers(0, 1))
        repeats.insert(0, Repeat(count, unit * draw(st.integers(-50, 50)), stride))
        span = max(span, count * stride)
    slots = draw(st.lists(st.integers(0, min(40, SIZE // max(span, 1) - 1)), unique=True, max_size=24))
    sources = [SIZE // 2 + unit * draw(st.integers(-2000, 2000)) for _ in slots]
    lengths = [length if repeats else unit * draw(st.integers(0, length // unit)) for _ in slots]
    plan = Plan.of(sources, [slot * span for slot in slots], lengths)
    return Plan(plan.source, plan.target, plan.length, tuple(repeats))


@settings(max_examples=60, deadline=None)
@given(plan=plans(), source_place=st.sampled_from(PLACES), target_place=st.sampled_from(PLACES))
def test_copy_and_checksum_equal_indexing(device, plan, source_place, target_place):
    source, target = allocate(device, source_place, seed=1), allocate(device, target_place)
    sources, targets = byte_offsets(plan)
    expected = np.zeros(SIZE, np.uint8)
    expected[targets] = read(source)[sources]

    copier = Copier(device, [source.region, target.region])
    plan = plan.shifted(source.region.start, target.region.start)
    copier.copy([plan])

    assert np.array_equal(read(target), expected)
    assert copier.checksum([plan]) == xxhash.xxh3_64_intdigest(read(source)[sources])


@pytest.mark.parametrize("place", PLACES)
def test_checksum_of_plans_larger_than_the_bounce_buffer(device, place):
    buffer = allocate(device, place, 3 * BOUNCE_BYTES, seed=2)
    data, start, long = read(buffer), buffer.region.start, BOUNCE_BYTES + 7
    one = Plan.of([start], [0], [1000])
    cases = [
        (Plan.of([start + long, start + 1], [0, 0], [long, long]), [data[long : 2 * long], data[1 : long + 1]]),
        (Plan.of(range(start, start + 2000 * 1024, 1024), [0] * 2000, [1000] * 2000), None),
        (Plan(one.source, one.target, one.length, (Repeat(1, 0, 0), Repeat(2000, 1024, 0))), None),
    ]
    rows = data[: 2000 * 1024].reshape(-1, 1024)[:, :1000]
    expected = b"".join(part.tobytes() for _, parts in cases for part in parts or [rows])
    assert Copier(device, [buffer.region]).checksum([plan for plan, _ in cases]) == xxhash.xxh3_64_intdigest(expected)


@pytest.mark.parametrize(
    ("source", "target", "length", "repeats", "message"),
    [
        (SIZE - 7, 0, 8, (), "plan 1: the source run of 8 bytes at 0x[0-9a-f]+ff9 lies in no region"),
        (0, -1, 8, (), "target run of 8 bytes"),
        (0, 0, -8, (), "negative length"),
        (0, 0, 2**63 - 1, (), "overflow"),
        (0, 0, 8, [(2, SIZE, 8)], "source run"),
        (0, 0, 8, [(2, 8, -8)], "target run"),
        (0, 0, 8, [(-1, 8, 8)], "negative count"),
        (0, 0, 8, [(5, 2**62, 8)], "overflow"),  # 4 * 2**62 wraps to 0.
        (0, 0, 8, [(1, 0, 0)] * 5, "at most four"),
    ],
)
def test_a_bad_run_is_named_and_nothing_moves(device, source, target, length, repeats, message):
    a, b = allocate(device, "device", seed=3), allocate(device, "device")
    scattered = Plan.of(range(6400, 0, -64), range(0, 6400, 64), [64] * 100)
    bad = Plan(*(np.array([value]) for value in (source, target, length)), tuple(Repeat(*r) for r in repeats))
    with pytest.raises(ValueError, match=message):
        Copier(device, [a.region, b.region]).copy([p.shifted(a.region.start, b.region.start) for p in (scattered, bad)])
    assert not read(b).any()


def test_repeats_may_step_between_regions_but_a_run_may_not(device):
    source, target = allocate(device, "device", seed=4), allocate(device, "host")
    start = source.region.start
    halves = [source.region._replace(size=100), source.region._replace(start=start + 100, size=100)]
    copier = Copier(device, [*halves, target.region])
    plan = Plan.of([start], [target.region.start], [100])

    copier.copy([Plan(plan.source, plan.target, plan.length, (Repeat(2, 100, 100),))])
    assert np.array_equal(read(target)[:200], read(source)[:200])
    for call in (copier.copy, copier.checksum):
        with pytest.raises(ValueError, match="lies in no region"):
            call([plan.shifted(1, 0)])


@pytest.mark.parametrize(
    ("pitch", "lengths"), [(160_001, range(1000, 6000, 50)), (160_000, range(32, 3232, 32))], ids=["odd", "whole lines"]
)
def test_long_runs_across_a_large_cache(device, pitch, lengths):
    source, target = allocate(device, "device", seed=6), allocate(device, "device", 16 << 20)
    plan = Plan.of(range(0, 100 * 1001, 1001), range(100 * pitch, 0, -pitch), lengths)
    sources, targets = byte_offsets(plan)
    expected = np.zeros(16 << 20, np.uint8)
    expected[targets] = read(source)[sources]
    Copier(device, [source.region, target.region]).copy([plan.shifted(source.region.start, target.region.start)])
    assert np.array_equal(read(target), expected)


def test_threads_copy_at_once(device):
    source, target = allocate(device, "host", seed=5), allocate(device, "device")
    copier = Copier(device, [source.region, target.region])
    offsets = range(0, SIZE, 64)
    plan = Plan.of(offsets, offsets, [64] * len(offsets)).shifted(source.region.start, target.region.start)
    barrier = threading.Barrier(4, timeout=60)

    def copy_share(index):
        barrier.wait()
        copier.copy([plan[index::4]])
        return copier.checksum([plan[index::4].reversed()])

    with ThreadPoolExecutor(4, initializer=device.enter_thread) as pool:
        checksums = list(pool.map(copy_share, range(4)))
    assert np.array_equal(read(target), read(source))
    assert checksums == [xxhash.xxh3_64_intdigest(read(source).reshape(-1, 64)[i::4].tobytes()) for i in range(4)]


@pytest.mark.parametrize("place", PLACES)
def test_buffers_are_aligned_and_say_where_they_are(device, place):
    buffer = allocate(device, place, 1000)
    assert buffer.region == (buffer.tensor.data_ptr(), 1000, device.kind == "npu" and place == "device")
    assert buffer.region.start % ALIGNMENT == 0


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (Plan(np.zeros(1), np.zeros(1, np.int64), np.zeros(1, np.int64)), "source must be a one-dimensional int64"),
        (Plan.of([1, 2], [1], [1, 1]), "differ in size"),
        (Plan(*[np.array([1, 2])] * 3, (Repeat(2, 0, 0),)), "equal lengths"),
    ],
)
def test_malformed_plans_are_refused(plan, message):
    with pytest.raises(ValueError, match=message):
        Copier(Device(), []).copy([plan])


def test_other_threads_run_during_a_copy():
    device, seen = Device(), threading.Event()
    source, target = device.allocate(8 << 20), device.allocate(8 << 20)
    copier = Copier(device, [source.region, target.region])
    plans, deadline = [Plan.of([source.region.start], [target.region.start], [8 << 20])], time.monotonic() + 60
    watcher, interval = threading.Timer(0.01, seen.set), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # So only the copier can give the GIL away.
    try:
        watcher.start()
        while not seen.is_set() and time.monotonic() < deadline:
            copier.copy(plans)
        assert seen.is_set()
    finally:
        sys.setswitchinterval(interval)


def test_impossible_regions_and_devices_are_refused():
    with pytest.raises(ValueError, match="cannot be a region"):
        Copier(Device(), [Region(2**62, 2**62)])
    with pytest.raises(ValueError, match="on an NPU, but the device is the CPU"):
        Copier(Device(), [Region(4096, 1, on_device=True)])
