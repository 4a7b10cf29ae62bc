"""Rolling restarts that meet trouble, with the real proxy and stub engines. tests/e2e/test_up.py has real engines."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness.serving.engines import complete
from vllm_ascend_kv.control.trust import ADMIN_TOKEN_VARIABLE
from vllm_ascend_kv.launch import rolling
from vllm_ascend_kv.launch.admin import ProxyAdmin
from vllm_ascend_kv.launch.deployment import Deployment
from vllm_ascend_kv.launch.supervisor import Supervisor

# Files in the folder steer it: it does not start while "broken" exists, and does not answer while "hold" does.
ENGINE = """
import asyncio, pathlib, signal, sys
from harness.serving.stub_engine import StubEngine

name, port, folder = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])

async def answer(engine, call):
    (folder / f"{name}.asked").touch()
    while (folder / "hold").exists():
        await asyncio.sleep(0.05)
    return await engine.answer(call)

async def main():
    engine = StubEngine(name)
    engine.port, engine.behaviour = port, answer
    await engine.start()
    await asyncio.Event().wait()

if (folder / "broken").exists():
    sys.exit(1)
if name == "decode-1":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
asyncio.run(main())
"""


class Reached(Exception):
    """Ends the supervisor's loop."""


class Rig:
    """What `ascend-kv up` runs, with stubs for the engines."""

    def __init__(self, supervisor, folder, decode=2):
        self.supervisor, self.reports = supervisor, []
        admin = ProxyAdmin(supervisor.reserve_port(), "token")
        deployment = Deployment("m", [[]] * 2, [[]] * decode, supervisor.reserve_port(), admin_port=admin.port)
        *self.engines, self.proxy = deployment.services(supervisor.reserve_port)
        for engine in self.engines:
            command = [sys.executable, "-c", ENGINE, engine.name, str(engine.port), str(folder)]
            supervisor.start(replace(engine, command=command, stop_seconds=1))
        supervisor.start(self.proxy)
        self._first_runs = list(supervisor.children)
        self.rolling = rolling.RollingRestart(supervisor, admin, self.reports.append)

    def run_until(self, condition):
        def step():
            self.rolling.step()
            if condition():
                raise Reached

        with pytest.raises(Reached):
            self.supervisor.restart_forever(self.reports.append, step)

    def run_until_report(self, text):
        known = len(self.reports)
        self.run_until(lambda: any(text in report for report in self.reports[known:]))

    def stopped_engines(self):
        return [run.service.name for run in self._first_runs if run.service.role and run.process.poll() is not None]


@pytest.fixture
def supervisor(monkeypatch):
    monkeypatch.setattr(rolling, "REMINDER_SECONDS", 2)
    with Supervisor(lambda service, line: print(service.name, line), {ADMIN_TOKEN_VARIABLE: "token"}) as supervisor:
        yield supervisor


@pytest.mark.full
@pytest.mark.timeout(180)
def test_an_open_request_keeps_its_engine_however_long_it_takes(supervisor, tmp_path):
    rig = Rig(supervisor, tmp_path)
    supervisor.wait_until_ready()
    (tmp_path / "hold").touch()
    with ThreadPoolExecutor(8) as clients:
        answers = [clients.submit(complete, rig.proxy.url, f"{index} " * 500, timeout=120) for index in range(8)]
        rig.run_until((tmp_path / "prefill-0.asked").exists)
        rig.rolling.request()
        rig.run_until_report("waiting for the open requests of prefill-0")
        assert rig.stopped_engines() == []
        (tmp_path / "hold").unlink()
        rig.run_until_report("done")
        assert all(answer.result()["choices"][0]["text"].startswith("decode") for answer in answers)
    assert rig.stopped_engines() == [engine.name for engine in rig.engines]
    assert any("decode-1 was killed by signal 9" in report for report in rig.reports)


@pytest.mark.full
@pytest.mark.timeout(180)
def test_it_halts_at_an_engine_that_cannot_start_and_outlasts_the_proxy(supervisor, tmp_path):
    rig = Rig(supervisor, tmp_path)
    supervisor.wait_until_ready()
    (tmp_path / "broken").touch()
    rig.rolling.request()
    rig.run_until_report("waiting for prefill-0, which is down")
    assert rig.stopped_engines() == ["prefill-0"]
    assert complete(rig.proxy.url, "hello")["choices"]

    (tmp_path / "broken").unlink()
    rig.run_until_report("draining decode-0")
    supervisor.child(rig.proxy).process.kill()
    rig.run_until_report("done")
    assert len(rig.stopped_engines()) == 4
    assert complete(rig.proxy.url, "hello")["choices"]


def test_the_only_engine_of_a_role_is_not_restarted(supervisor, tmp_path):
    rig = Rig(supervisor, tmp_path, decode=1)
    rig.rolling.request()
    rig.rolling.step()
    assert rig.reports == [
        "Nothing is restarted: another engine must serve meanwhile, which takes at least --decode 2."
    ]
    assert rig.stopped_engines() == []
