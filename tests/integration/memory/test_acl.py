"""The ACL back end, against a libascendcl that is compiled with the vendor's headers."""

import gc
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.emulator.build import ROOT, acl_library, compile_against_acl
from tests.support.npu.stand_in import stand_in_npu
from vllm_ascend_kv import _native
from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import device_of
from vllm_ascend_kv.memory.plan import Plan, Region, Repeat

pytestmark = pytest.mark.emulated

NPU = "npu:3"
SOURCES = ROOT / "tests" / "csrc"
UNSUPPORTED, INVALID, OUT_OF_MEMORY, INTERNAL = 207000, 107000, 207001, 507000
BLOCKS, TOKENS, HEADS, HEAD_BYTES = 400, 16, 4, 64
BLOCK_BYTES = TOKENS * HEADS * HEAD_BYTES
SHUFFLED = np.random.default_rng(0).permutation(BLOCKS)[:300]


@pytest.fixture
def npu():
    with stand_in_npu() as npu:
        yield npu


class Layer:
    """One allocation whose blocks each hold K, then V, and a buffer to pack K into."""

    def __init__(self, place):
        device = device_of(torch.device(NPU))
        pages = torch.randn(BLOCKS, 2, TOKENS, HEADS, HEAD_BYTES // 2, dtype=torch.bfloat16).to(NPU)
        self.keys = pages[:, 0]
        self.buffer = (device.allocate if place == "device" else device.allocate_host)(BLOCKS * BLOCK_BYTES)
        region = Region(pages.data_ptr(), pages.nbytes, on_device=True)
        self.copier = Copier(device, [region, self.buffer.region], [self.keys])

    def packing(self, blocks, heads):
        source = self.keys.data_ptr() + np.asarray(blocks) * 2 * BLOCK_BYTES
        if heads == HEADS:
            plan = Plan(source, source, np.full_like(source, BLOCK_BYTES))
        else:
            repeats = (Repeat(TOKENS, HEADS * HEAD_BYTES, 0),)
            plan = Plan(source, source, np.full_like(source, heads * HEAD_BYTES), repeats)
        return plan.packing(self.buffer.region.start)

    def pack(self, blocks, heads=HEADS):
        self.buffer.tensor.zero_()
        plan = self.packing(blocks, heads)
        self.copier.copy([plan])
        packed = self.buffer.tensor[: plan.nbytes].view(torch.bfloat16).cpu()
        assert torch.equal(packed, self.keys[blocks, :, :heads].ravel().cpu())


@pytest.mark.parametrize(
    ("place", "blocks", "heads", "tasks"),
    [
        pytest.param("host", np.arange(300), HEADS, 1, id="consecutive strided blocks to the host in one 2D copy"),
        pytest.param("host", SHUFFLED, 1, 300, id="a 2D copy to the host for each block's head slice"),
        pytest.param("device", [7, 3], HEADS, 2, id="a copy for each of a few blocks"),
        pytest.param("device", np.arange(300), HEADS, 2, id="consecutive strided blocks in one gather"),
        pytest.param("device", np.arange(300), 1, 2, id="consecutive blocks' head slices in one gather"),
        pytest.param("device", SHUFFLED, HEADS, 2, id="scattered blocks in one gather"),
        pytest.param("device", SHUFFLED, 1, 2, id="scattered head slices in one gather"),
    ],
)
def test_a_layer_takes_few_device_tasks(npu, place, blocks, heads, tasks):
    layer, before = Layer(place), npu.device_tasks()
    layer.pack(blocks, heads)
    assert npu.device_tasks() - before <= tasks

    packed = layer.keys[blocks, :, :heads].clone()
    layer.keys.zero_()
    before = npu.device_tasks()
    layer.copier.copy([layer.packing(blocks, heads).reversed()])
    assert npu.device_tasks() - before <= tasks
    assert torch.equal(layer.keys[blocks, :, :heads], packed)
    assert layer.keys.count_nonzero() == packed.count_nonzero()


def test_scattered_blocks_go_to_the_host_in_a_batch(npu):
    layer, before = Layer("host"), npu.device_calls()
    layer.pack(np.sort(SHUFFLED)[::-1].copy())
    assert npu.device_calls() - before == 1


def test_an_index_is_uploaded_once_while_it_is_among_the_latest(npu, monkeypatch):
    monkeypatch.setattr("vllm_ascend_kv.memory.gather.MAX_CACHED_ROWS", 2 * len(SHUFFLED))
    layer, launches = Layer("device"), []
    for shift in (0, 0, 1, 0, 2, 1):
        before = npu.torch_calls
        layer.pack(np.roll(SHUFFLED, shift))
        launches.append(npu.torch_calls - before)
    assert launches == [2, 1, 2, 1, 2, 2]


def test_a_gather_that_is_scattered_on_both_sides_is_cut_into_chunks(npu, monkeypatch):
    monkeypatch.setattr("vllm_ascend_kv.memory.gather.CHUNK_BYTES", 128 * BLOCK_BYTES)
    layer, places = Layer("device"), SHUFFLED[::-1].copy()
    plan = layer.packing(SHUFFLED, HEADS)
    layer.copier.copy([Plan(plan.source, layer.buffer.region.start + places * BLOCK_BYTES, plan.length)])
    assert npu.torch_calls == 1 + 2 * 3
    assert torch.equal(layer.buffer.tensor.view(torch.bfloat16).view(layer.keys.shape)[places], layer.keys[SHUFFLED])


def test_a_cache_that_was_allocated_in_inference_mode_is_written(npu):
    with torch.inference_mode():
        layer = Layer("device")
        layer.buffer.tensor.zero_()
    layer.copier.copy([layer.packing(SHUFFLED, HEADS).reversed()])
    assert npu.torch_calls == 2
    assert not layer.keys[SHUFFLED].any()


def test_a_cann_without_batches_gets_a_loop():
    with stand_in_npu(old_cann=True) as npu:
        before = npu.device_calls()
        Layer("host").pack(SHUFFLED)
        assert npu.device_calls() - before == len(SHUFFLED)


@pytest.mark.parametrize(
    ("call", "code", "place"),
    [
        ("aclrtMemcpyBatchAsync", UNSUPPORTED, "host"),
        ("aclrtMemcpy2dAsync", UNSUPPORTED, "device"),
        ("aclrtMemcpy2dAsync", INVALID, "device"),
    ],
)
def test_a_call_that_the_chip_refuses_is_tried_once(npu, call, code, place):
    layer, before = Layer(place), npu.acl.calls(call)
    npu.acl.fail(call, code)
    layer.pack([1, 2, 3, 0])
    layer.pack([4, 5, 6, 0])
    assert npu.acl.calls(call) - before == 1


@pytest.mark.parametrize(
    ("call", "after", "place", "blocks", "heads"),
    [
        ("aclrtCreateStream", 0, "host", [1], HEADS),
        ("aclrtMemcpyAsync", 1, "device", [3, 2, 1], HEADS),
        ("aclrtMemcpy2dAsync", 1, "host", [3, 1], 1),
        ("aclrtMemcpyBatchAsync", 0, "host", [1, 2, 3, 0], HEADS),
        ("aclrtSynchronizeStream", 0, "host", [1], HEADS),
    ],
)
def test_an_error_names_its_call_and_leaves_nothing_in_flight(npu, call, after, place, blocks, heads):
    layer = Layer(place)
    npu.acl.fail(call, INTERNAL, after)
    with pytest.raises(_native.AclError, match=f"{call} failed with ACL error {INTERNAL}: injected fault"):
        layer.pack(blocks, heads)
    assert npu.acl.queued() == 0
    layer.pack(blocks, heads)


def test_streams_are_reused(npu):
    layer, before = Layer("host"), npu.acl.calls("aclrtCreateStream")
    for block in range(5):
        layer.pack([block])
    assert npu.acl.calls("aclrtCreateStream") - before == 1


def test_pinned_memory_lives_as_long_as_its_last_view(npu):
    gc.collect()
    device, before = device_of(torch.device(NPU)), npu.acl.calls("aclrtFreeHost")
    views = [device.allocate_host(100).tensor[50:]]
    assert npu.acl.calls("aclrtFreeHost") == before
    with ThreadPoolExecutor() as pool:
        pool.submit(views.clear).result()
    assert npu.acl.calls("aclrtFreeHost") == before + 1

    npu.acl.fail("aclrtMallocHost", OUT_OF_MEMORY)
    with pytest.raises(_native.AclError, match=f"aclrtMallocHost failed with ACL error {OUT_OF_MEMORY}"):
        device.allocate_host(100)


def test_an_event_covers_only_the_writes_before_it(npu):
    device, landed = device_of(torch.device(NPU)), []
    torch.npu.default_stream().launch(lambda: landed.append("first layer"))
    event = device.record_event()
    torch.npu.default_stream().launch(lambda: landed.append("second layer"))
    assert landed == []
    with ThreadPoolExecutor(initializer=device.enter_thread) as pool:
        pool.submit(event.synchronize).result()
    assert landed == ["first layer"]


def test_a_thread_without_a_device_is_caught(npu):
    layer, event = Layer("host"), device_of(torch.device(NPU)).record_event()
    with ThreadPoolExecutor() as pool:
        assert "ACL error 107002" in str(pool.submit(layer.pack, [1]).exception())
        assert "set no device" in str(pool.submit(event.synchronize).exception())
    assert len(npu.take_violations()) == 2


def test_a_missing_cann_is_explained(tmp_path):
    with pytest.raises(_native.AclError, match=r"set_env\.sh.*libascendcl\.so"):
        _native.AclDevice(0, str(tmp_path / "libascendcl.so"))


def test_our_declarations_match_the_vendors_headers():
    assert compile_against_acl("signatures.o", "-c", SOURCES / "signatures.cpp").exists()


def test_random_plans_pass_the_sanitizers():
    flags = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    library = acl_library(*flags)
    sources = [path for path in sorted((ROOT / "csrc").glob("*.cpp")) if not path.name.startswith(("module", "hccl"))]
    program = compile_against_acl(
        "sanitized", *flags, SOURCES / "sanitized.cpp", *sources, library, f"-Wl,-rpath,{library.parent}", "-ldl"
    )
    result = subprocess.run([program, library], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
