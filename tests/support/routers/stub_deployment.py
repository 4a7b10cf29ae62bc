"""The real proxy and stub engines in one event loop."""

import asyncio
import contextlib
import functools
import json
import time
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

from harness.serving.engines import free_port
from harness.serving.proxy import sum_of_samples
from harness.serving.stub_engine import StubEngine
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.proxy.metrics import OUTCOMES
from vllm_ascend_kv.proxy.server import ProxySettings, running


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


async def until(condition):
    deadline = time.monotonic() + 60
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.002)


async def hang(engine, call):
    await engine.meet(call)
    await asyncio.Event().wait()


def refuse(status, message="no"):
    async def behaviour(engine, call):
        return web.json_response({"error": {"message": message, "code": status}}, status=status)

    return behaviour


def documents(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


@dataclass
class StubDeployment:
    """The real proxy's client, and the stub engines behind that proxy."""

    prefill: list
    decode: list
    client: aiohttp.ClientSession
    admin: aiohttp.ClientSession | None = None

    def open(self, route="/v1/completions", headers=None, **body):
        return self.client.post(route, json={"prompt": "hello", **body}, headers=headers)

    async def post(self, *args, **body):
        async with self.open(*args, **body) as response:
            return response.status, await response.read()

    async def complete(self, *args, **body):
        """The answer's JSON, or that of its first event."""
        status, answer = await self.post(*args, **body)
        assert status == 200, answer
        return documents(answer)[0] if body.get("stream") else json.loads(answer)

    async def change(self, verb, role, instances):
        async with self.admin.post(f"/instances/{verb}", json={"type": role, "instances": instances}) as response:
            return response.status, await response.json()

    async def states(self):
        async with self.client.get("/status") as response:
            return {engine["url"]: engine["state"] for engine in (await response.json())["instances"]}

    async def until_state(self, engine, state):
        """The state of an engine that has left is None."""

        async def reached():
            return (await self.states()).get(engine.url) == state

        await until(reached)

    async def outcomes(self):
        counts = {outcome: await self.metric("handoffs_total", outcome=outcome) for outcome in OUTCOMES}
        return {outcome: count for outcome, count in counts.items() if count}

    async def metric(self, name, **labels):
        async with self.client.get("/metrics") as response:
            return sum_of_samples(await response.text(), f"ascend_kv_proxy_{name}", **labels)

    async def until_metric(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await until(reached)


@contextlib.asynccontextmanager
async def deployment(prefill=1, decode=1, secret=None, metrics=(), up=None, admin=False, **settings):
    """`metrics` has each engine's /metrics, P's first. It waits until `up` engines are up, by default all.

    On the way out it checks that the proxy's load counters return to zero.
    """
    trust = Trust(secret)
    async with contextlib.AsyncExitStack() as stack:
        ps = [await StubEngine(f"p{index}", trust).start() for index in range(prefill)]
        ds = [await StubEngine(f"d{index}", trust).start() for index in range(decode)]
        for engine in ps + ds:
            stack.push_async_callback(engine.stop)
        for engine, text in zip(ps + ds, metrics, strict=False):
            engine.metrics = text
        if admin:
            settings["admin_port"] = free_port()
        settings = ProxySettings([URL(p.url) for p in ps], [URL(d.url) for d in ds], **settings)
        url = await stack.enter_async_context(running(settings, trust))
        deployed = StubDeployment(ps, ds, await stack.enter_async_context(aiohttp.ClientSession(url)))
        if admin:
            admin_client = aiohttp.ClientSession(f"http://127.0.0.1:{settings.admin_port}")
            deployed.admin = await stack.enter_async_context(admin_client)
        await deployed.until_metric("engine_up", prefill + decode if up is None else up)
        yield deployed
        await deployed.until_metric("engine_load", 0)
        await deployed.until_metric("open_transfers", 0)
