"""`ascend-kv doctor` against real transports, and its device checks on the stand-in NPU."""

import json
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch

from tests.support.npu.stand_in import stand_in_npu
from tests.support.transport.movers import device_for
from vllm_ascend_kv.doctor import pairing, pattern
from vllm_ascend_kv.doctor.devices import check_devices
from vllm_ascend_kv.doctor.isolation import CheckFailed, isolated
from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.options.connectors import HandoffOptions

DOCTOR = [sys.executable, "-m", "vllm_ascend_kv.cli", "doctor"]


@pytest.mark.full
def test_two_doctors_verify_every_installed_transport():
    with subprocess.Popen([*DOCTOR, "--listen"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as listener:
        try:
            address = next(line for line in listener.stderr if "--peer" in line).split()[-1]
            assert address.startswith("127.0.0.1:")
            reader = subprocess.run([*DOCTOR, "--json", "--peer", address], capture_output=True, text=True, timeout=600)
            output, _ = listener.communicate(timeout=120)
        finally:
            listener.kill()
    assert (reader.returncode, listener.returncode) == (0, 0), reader.stderr + output
    report = json.loads(reader.stdout)
    assert report["versions"]["torch"] == torch.__version__
    speeds = {
        finding["topic"]: finding["gb_per_second"] for finding in report["findings"] if "gb_per_second" in finding
    }
    assert speeds.keys() >= {"copier", "mooncake", "hccl"}
    assert all(measured.keys() == pattern.SHAPES.keys() for measured in speeds.values())


def test_a_problem_fails_the_command_and_the_report_is_still_json():
    arguments = ["--json", "--timeout=0.001", "--kv-transfer-config={}"]
    result = subprocess.run([*DOCTOR, *arguments], capture_output=True, text=True, timeout=120)
    problems = [finding["topic"] for finding in json.loads(result.stdout)["findings"] if finding["status"] == "problem"]
    assert (result.returncode, problems) == (1, ["devices", "configuration"])


def doctor(timeout=60):
    return pairing.PeerCheck(HandoffOptions(), "127.0.0.1", 0, timeout)


def test_a_silent_peer_and_a_taken_port_are_problems():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        (unanswered,) = doctor(timeout=0.2).read_from(f"127.0.0.1:{port}")
        (taken,) = doctor().listen(port, pytest.fail)
    assert (unanswered.status, taken.status) == ("problem", "problem")
    assert "no answer" in unanswered.summary
    assert "in use" in taken.summary


def test_the_listener_outlasts_a_wrong_secret_and_a_failing_transport(monkeypatch):
    def fail(*_):
        raise CheckFailed("injected fault")

    monkeypatch.setattr(pairing, "isolated", fail)
    secrets = iter(["right", "wrong", "right"])
    monkeypatch.setattr(pairing.Trust, "from_environment", lambda: pairing.Trust(next(secrets)))
    addresses, heard = queue.Queue(), []
    listener = threading.Thread(target=lambda: heard.extend(doctor().listen(0, addresses.put)), daemon=True)
    listener.start()
    address = addresses.get(timeout=60)

    (refused,) = doctor().read_from(address)
    assert "ASCEND_KV_SECRET" in refused.summary
    mooncake, hccl, _ = doctor().read_from(address)
    assert (mooncake.status, hccl.status) == ("problem", "warning")
    assert mooncake.summary == "Failed on the peer: injected fault"
    listener.join(60)
    assert heard[0].summary == "Failed here: injected fault"


@pytest.mark.parametrize(
    ("timeout", "check", "argument", "message"),
    [
        (60, "builtins:int", "x", "ValueError: invalid literal"),
        (60, "signal:raise_signal", signal.SIGKILL, "died with exit code -9"),
        (0.5, "time:sleep", 600, "no result within 0.5 s"),
    ],
)
def test_the_doctor_outlives_its_checks(timeout, check, argument, message):
    with pytest.raises(CheckFailed, match=message), isolated(timeout, check, argument):
        pass


@contextmanager
def serve_on_the_stand_in(options):
    with device_for("datadist/stand-in"), pattern.serve(options, "127.0.0.1", 0) as served:
        yield served


@pytest.mark.emulated
def test_the_pattern_moves_through_datadist():
    options, check = HandoffOptions(transport="datadist"), "tests.integration.cli.test_doctor:serve_on_the_stand_in"
    with (
        isolated(120, check, options) as served,
        device_for("datadist/stand-in"),
        pattern.read(options, "127.0.0.1", 0, *served) as speeds,
    ):
        assert speeds.keys() == pattern.SHAPES.keys()


def test_one_wrong_byte_is_noticed():
    device = Device()
    source, target = device.allocate(pattern.CACHE_BYTES), device.allocate(pattern.CACHE_BYTES)
    source.tensor.copy_(torch.from_numpy(pattern.pattern()))
    source.tensor[12345] += 1
    with pytest.raises(pattern.WrongBytes, match="1 bytes are wrong"):
        pattern.measure(device, Copier(device, [source.region, target.region]).copy, source.region.start, target)


@pytest.mark.emulated
@pytest.mark.parametrize("old_cann", [False, True])
def test_the_copier_is_verified_in_every_direction_of_an_npu(old_cann, monkeypatch):
    monkeypatch.delenv("ASCEND_KV_CPU", raising=False)
    with stand_in_npu(old_cann=old_cann), check_devices(3) as findings, check_devices(8) as (absent,):
        verified = [finding.summary for finding in findings if finding.gb_per_second]
    assert verified == ["Verified within the NPU.", "Verified NPU to host.", "Verified host to NPU."]
    assert {"link mode", "pool"} <= {finding.topic for finding in findings}
    assert [each.status for each in findings if each.status != "ok" and each.topic != "link mode"] == [
        "warning"
    ] * 2 * old_cann
    assert (absent.status, absent.remedy) == ("problem", "Give --device 0 to 7.")
