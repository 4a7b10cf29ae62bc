"""What the proxy costs, against stub engines that answer at once: `python -m benchmarks.proxy`."""

import asyncio
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection

import aiohttp
import msgspec
import typer
import uvloop
from aiohttp import web
from rich.console import Console
from rich.table import Table

from tests.support.proxy import Proxy
from tests.support.stub_engine import DONE, Call, StubEngine, event
from vllm_ascend_kv.trust import SECRET_VARIABLE, Trust

SECRET = "benchmark"
TOKEN = event({"choices": [{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}]})
TOKEN_INTERVAL_SECONDS = 0.2


async def generate(engine: StubEngine, call: Call) -> web.StreamResponse:
    stream = await call.open_stream()
    await engine.meet(call)
    await stream.write(TOKEN)
    for _ in range(call.body["max_tokens"] - 1):
        await asyncio.sleep(TOKEN_INTERVAL_SECONDS)
        await stream.write(TOKEN)
    await stream.write_eof(DONE)
    return stream


def run_stub(role: str, parent: Connection) -> None:
    async def serve() -> None:
        engine = await StubEngine(role, Trust(SECRET), keep_calls=False).start()
        if role == "decode":
            engine.behaviour = generate
        parent.send(engine.url)
        await asyncio.Event().wait()

    uvloop.run(serve())


def start_stub(role: str) -> str:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=run_stub, args=(role, theirs), daemon=True).start()
    return str(ours.recv())


async def stream(session: aiohttp.ClientSession, url: str, prompt: str, tokens: int) -> float:
    """Returns the seconds to the first token."""
    body = msgspec.json.encode({"prompt": prompt, "max_tokens": tokens, "stream": True})
    start = time.perf_counter()
    async with session.post(f"{url}/v1/completions", data=body) as response:
        first = await response.content.readany()
        elapsed = time.perf_counter() - start
        answer = first + await response.read()
    if answer != TOKEN * tokens + DONE:
        raise RuntimeError(f"Wrong answer: {answer[:300]!r}")
    return elapsed


async def measure_latency(session: aiohttp.ClientSession, proxy: Proxy, decode_url: str, requests: int) -> Table:
    table = Table("prompt", "D alone", "through the proxy", "added", "added at p99")
    table.title = "Median ms to the first token, with both engines' callbacks and signatures"
    for kib in (1, 16, 128):
        times: dict[str, list[float]] = {decode_url: [], proxy.url: []}
        for index in range(requests):
            for url, samples in times.items():
                samples.append(1000 * await stream(session, url, f"{index:8}" * 128 * kib, tokens=1))
                await asyncio.sleep(0.002)  # Lets the request's tail end, so that the next one meets idle servers.
        direct, proxied = (statistics.quantiles(samples, n=100) for samples in times.values())
        figures = (direct[49], proxied[49], proxied[49] - direct[49], proxied[98] - direct[98])
        table.add_row(f"{kib} KiB", *(f"{figure:.2f}" for figure in figures))
    return table


async def measure_memory(session: aiohttp.ClientSession, proxy: Proxy, streams: int, waves: int) -> Table:
    table = Table("wave", "open streams", "resident MiB", "descriptors", title="The proxy in the middle of each wave")
    for wave in range(1, waves + 1):
        answers = asyncio.gather(*(stream(session, proxy.url, f"{wave} {i} " * 200, 40) for i in range(streams)))
        await asyncio.sleep(30 * TOKEN_INTERVAL_SECONDS)
        names = ("ascend_kv_proxy_open_transfers", "process_resident_memory_bytes", "process_open_fds")
        transfers, memory, descriptors = [await asyncio.to_thread(proxy.metric, name) for name in names]
        table.add_row(str(wave), f"{transfers:.0f}", f"{memory / 2**20:.1f}", f"{descriptors:.0f}")
        await answers
    return table


def main(requests: int = 500, streams: int = 1000, waves: int = 6) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    prefill_url, decode_url = start_stub("prefill"), start_stub("decode")

    async def measure(proxy: Proxy) -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            Console().print(await measure_latency(session, proxy, decode_url, requests))
            Console().print(await measure_memory(session, proxy, streams, waves))

    with Proxy([prefill_url], [decode_url], env={SECRET_VARIABLE: SECRET}) as proxy:
        uvloop.run(measure(proxy))


if __name__ == "__main__":
    typer.run(main)
