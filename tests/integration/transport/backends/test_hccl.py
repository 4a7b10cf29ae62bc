"""What the transport `hccl` must do on an NPU beyond moving bytes: keep a peer's death away from the model."""

import ctypes
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest

from tests.emulator.build import ROOT, acl_library, compile_against_acl, hccl_library
from tests.support.npu.acl import load_acl
from tests.support.transport.hccl import load_hccl
from tests.support.transport.movers import PATIENCE, SHORT_TIMEOUT, PeerProcess, Side, device_for, eventually, shuffled
from vllm_ascend_kv.transport.backends import hccl
from vllm_ascend_kv.transport.backends.hccl_group import RECEIVER, SENDER

SETUP = "hccl/stand-in"
SOURCES = ROOT / "tests" / "csrc"
PLANS = [shuffled(4096, 1 << 20)]
INTERNAL, DEVICE_TO_DEVICE = 507899, 3

emulated, full = pytest.mark.emulated, pytest.mark.full


def test_our_declarations_and_defaults_match_the_vendors_headers():
    program = compile_against_acl("signatures", SOURCES / "signatures.cpp")
    assert subprocess.run([program]).returncode == 0, "the exit code is the line of signatures.cpp"


@full
def test_transfers_and_failures_pass_the_sanitizers():
    flags = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    libraries = hccl_library(*flags), acl_library(*flags)
    sources = SOURCES / "hccl_sanitized.cpp", ROOT / "csrc" / "hccl_communicator.cpp", ROOT / "csrc" / "acl_api.cpp"
    paths = [f"-Wl,-rpath,{library.parent}" for library in libraries]
    program = compile_against_acl("hccl_sanitized", *flags, *sources, "-Wl,--no-as-needed", *libraries, *paths, "-ldl")
    result = subprocess.run([program], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def device():
    """Fails the test if it breaks a rule of the stand-ins, or leaves a context behind."""
    with device_for(SETUP, short_timeouts=True) as device:
        before = contexts()
        yield device
        eventually(lambda: contexts() <= before)


def contexts():
    return load_acl().library.standInContexts()


def current_context():
    context = ctypes.c_void_p()
    assert load_acl().library.aclrtGetCurrentContext(ctypes.byref(context)) == 0
    return context.value


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


@contextmanager
def running_model(device):
    """A thread that keeps needing the GIL and the device's default context. Fails on leaving if it lacked either."""
    acl, stopped, steps = load_acl().library, threading.Event(), [time.monotonic()]

    def run():
        stream, size = ctypes.c_void_p(), ctypes.c_size_t(8)
        source, target = np.zeros((2, 1), np.int64)
        assert acl.aclrtCreateStream(ctypes.byref(stream)) == 0
        while not stopped.wait(0.01):
            source += 1
            assert acl.aclrtMemcpyAsync(pointer(target), size, pointer(source), size, DEVICE_TO_DEVICE, stream) == 0
            assert acl.aclrtSynchronizeStream(stream) == 0 and target == source
            steps.append(time.monotonic())

    with ThreadPoolExecutor(1, initializer=device.enter_thread) as thread:
        model = thread.submit(run)
        try:
            yield
        finally:
            stopped.set()
        model.result()
    steps.append(time.monotonic())
    assert max(later - earlier for earlier, later in pairwise(steps)) < 0.8 * SHORT_TIMEOUT


@contextmanager
def struck_before(owner, method, strike):
    """Strikes the peer just before the method's first call, so that a transfer is sure to wait for it."""
    original, strikes = getattr(owner, method), [strike]

    def replacement(*arguments):
        while strikes:
            strikes.pop()()
        return original(*arguments)

    with patch.object(owner, method, replacement):
        yield


@emulated
@pytest.mark.parametrize("fate", ["freeze", pytest.param("kill", marks=full)])
def test_the_model_runs_on_while_a_receive_waits_for_a_dead_peer(device, fate):
    aborts, before = load_acl().calls("aclrtStreamAbort"), contexts()
    with PeerProcess(SETUP, short_timeouts=True) as peer, Side(SETUP, device, lease_seconds=PATIENCE) as side:
        with running_model(device), struck_before(hccl._PairReceiver, "start", getattr(peer, fate)):
            error = side.read(peer, PLANS).result(PATIENCE)
            assert error.cause == "transport" and f"within {SHORT_TIMEOUT * 1000} ms" in str(error)
            assert load_acl().calls("aclrtStreamAbort") == aborts + 1 and contexts() <= before
        if fate == "freeze":
            peer.thaw()
            assert side.read(peer, PLANS).result(PATIENCE) is None and side.holds(peer, PLANS)


@emulated
@pytest.mark.parametrize("fate", [pytest.param("freeze", marks=full), "kill"])
def test_the_model_runs_on_while_a_send_waits_for_a_dead_reader(device, fate):
    aborts, before = load_acl().calls("aclrtStreamAbort"), contexts()
    with (
        Side(SETUP, device, seed=1, serves=True, reads=False) as server,
        PeerProcess(SETUP, reads=True, short_timeouts=True) as reader,
    ):
        with running_model(device), struck_before(hccl._PairSender, "pull", getattr(reader, fate)):
            reader.ask("read", server.description, PLANS)
            eventually(lambda: load_acl().calls("aclrtStreamAbort") > aborts and contexts() <= before)
        reader.kill()


@pytest.fixture
def native(device):
    from vllm_ascend_kv import _hccl

    return _hccl


@pytest.fixture
def new_end(native):
    """Makes a communicator on the device with the index of its rank."""
    libraries, ends = native.Libraries("libascendcl.so", "libhccl.so"), []

    def new_end(rank, wait_ms=PATIENCE * 1000, hccl_timeout_seconds=PATIENCE):
        limits = {"buffer_mb": 1, "wait_ms": wait_ms, "hccl_timeout_seconds": hccl_timeout_seconds}
        ends.append(native.Communicator(libraries, rank, rank, **limits))
        return ends[-1]

    yield new_end
    for end in ends:
        end.close()


@pytest.fixture
def other_thread(device):
    with ThreadPoolExecutor(1, initializer=device.enter_thread) as thread:
        yield thread


def move(end, array):
    end.move(array.ctypes.data, array.nbytes)


def link(sender, receiver, other_thread):
    """Joins the ends and makes their first transfer."""
    root_info, source, target = sender.make_root_info(), np.arange(1000), np.zeros(1000, int)
    sent = other_thread.submit(lambda: (sender.join(root_info), move(sender, source)))
    receiver.join(root_info)
    move(receiver, target)
    sent.result()
    assert np.array_equal(source, target)


@emulated
def test_each_end_has_a_context_and_the_thread_keeps_its_own(new_end, other_thread):
    ours, before, ends = current_context(), contexts(), (new_end(SENDER), new_end(RECEIVER))
    link(*ends, other_thread)
    assert current_context() == other_thread.submit(current_context).result() == ours
    assert contexts() == before + 2
    for end in 2 * ends:
        end.close()
    assert (current_context(), contexts()) == (ours, before)


@emulated
@pytest.mark.parametrize("abort_fails", [False, pytest.param(True, marks=full)])
def test_nothing_lands_after_a_receive_has_failed(native, new_end, other_thread, abort_fails):
    sender, receiver = new_end(SENDER, wait_ms=1000), new_end(RECEIVER, wait_ms=1000)
    link(sender, receiver, other_thread)
    if abort_fails:
        load_acl().fail("aclrtStreamAbort", INTERNAL)
    with pytest.raises(native.HcclError, match="within 1000 ms"):
        move(receiver, target := np.zeros(1000))
    with pytest.raises(native.HcclError, match="within 1000 ms"):
        move(sender, np.ones(1000))
    assert not target.any()
    with pytest.raises(native.HcclError, match="is closed"):
        move(receiver, target)


@emulated
def test_hccls_own_timeout_fails_only_the_context_of_that_peer(device, native, new_end, other_thread):
    receiver, healthy = new_end(RECEIVER, hccl_timeout_seconds=2), (new_end(SENDER), new_end(RECEIVER))
    link(new_end(SENDER), receiver, other_thread)
    link(*healthy, other_thread)
    with running_model(device), pytest.raises(native.HcclError, match="WithTimeout failed with ACL error 507048"):
        move(receiver, np.zeros(8))
    sent = other_thread.submit(move, healthy[0], np.ones(8))
    move(healthy[1], target := np.zeros(8))
    assert sent.result() is None and target.all()


@emulated
@pytest.mark.parametrize(
    "call",
    [
        "aclrtCreateContext",
        "aclrtCreateStream",
        "aclrtSetStreamFailureMode",
        "HcclGetRootInfo",
        "HcclCommInitRootInfoConfig",
    ],
)
def test_a_failed_set_up_names_the_call_and_leaves_nothing(native, new_end, call):
    ours, before, sender = current_context(), contexts(), new_end(SENDER)
    load_acl().fail(call, INTERNAL)
    with pytest.raises(native.HcclError, match=f"{call} failed with (ACL|HCCL) error .*injected fault"):
        sender.join(sender.make_root_info())
    assert (current_context(), contexts()) == (ours, before)


@emulated
def test_the_model_runs_on_while_a_set_up_waits_for_nobody(device, native, new_end, monkeypatch):
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", str(SHORT_TIMEOUT))
    sender = new_end(SENDER)
    with running_model(device), pytest.raises(native.HcclError, match="HCCL error 9"):
        sender.join(sender.make_root_info())


@emulated
@pytest.mark.parametrize("size", [0, 4107, 4108, 4109])
def test_a_damaged_root_info_is_refused(native, new_end, size):
    with pytest.raises(native.HcclError, match="HCCL error 1" if size == 4108 else f"cannot have {size} bytes"):
        new_end(RECEIVER).join(bytes(size))


@emulated
def test_a_missing_library_is_explained(native, tmp_path):
    with pytest.raises(native.HcclError, match=r"set_env\.sh.*libhccl\.so"):
        native.Libraries("libascendcl.so", str(tmp_path / "libhccl.so"))
    with pytest.raises(native.HcclError, match="lacks HcclGetRootInfo"):
        native.Libraries("libascendcl.so", "libascendcl.so")


@emulated
def test_the_stand_in_refuses_work_in_the_models_context(device):
    assert load_hccl().HcclGetRootInfo(ctypes.create_string_buffer(4108)) != 0
    assert load_acl().take_violations() == ["HcclGetRootInfo: a failure here would fail the model's context"]
