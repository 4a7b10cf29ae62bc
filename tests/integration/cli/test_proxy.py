import asyncio
import signal
import socket
import subprocess
import sys

import aiohttp
import pytest
import typer

from harness.serving.proxy import Proxy
from harness.serving.stub_engine import StubEngine
from tests.support.routers.stub_deployment import in_event_loop, until
from vllm_ascend_kv.cli.proxy import proxy as proxy_command


@pytest.mark.parametrize("signals", [1, 2])
@in_event_loop
async def test_one_signal_lets_open_requests_finish_and_a_second_does_not(signals):
    p, d = await StubEngine("p").start(), await StubEngine("d").start()
    draining = asyncio.Event()

    async def answer_late(engine, call):
        await draining.wait()
        return await engine.answer(call)

    d.behaviour = answer_late
    with Proxy([p.url], [d.url], args=["--drain-seconds=300"]) as proxy:
        async with aiohttp.ClientSession(proxy.url) as client:
            request = asyncio.ensure_future(client.post("/v1/completions", json={"prompt": "a"}))
            await until(lambda: d.calls)
            proxy.process.send_signal(signal.SIGTERM)
            await until(lambda: "open requests" in proxy.log())
            with pytest.raises(aiohttp.ClientConnectorError):
                await client.get("/health")
            if signals == 1:
                draining.set()
                assert (await request).status == 200 and d.calls[0].pairings[0].result().ticket.boot == "p"
            else:
                proxy.process.send_signal(signal.SIGINT)
                assert (await request).status == 503 and "shut down" in await request.result().text()
        await until(lambda: proxy.process.poll() is not None)
        assert proxy.process.returncode == 0 and "Traceback" not in proxy.log()
    await asyncio.gather(p.stop(), d.stop())


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ({}, "--admin-port to add"),
        ({"admin_port": 8000}, "must differ"),
        ({"admin_port": 0, "decode": ["dns+https://localhost"]}, "cannot use HTTPS"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, hint):
    with pytest.raises(typer.BadParameter, match=hint):
        proxy_command(**flags)


def test_a_taken_port_is_a_plain_error_and_no_engine_library_is_imported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        engines = [f"--{role}=127.0.0.1:{port}" for role in ("prefill", "decode")]
        command = [sys.executable, "-X", "importtime", "-m", "vllm_ascend_kv.cli", "proxy", f"--port={port}", *engines]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "already in use" in result.stderr and "Traceback" not in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "aiohttp" in imported and not imported & {"vllm", "torch"}
