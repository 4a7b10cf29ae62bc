"""What the proxy costs, against stub engines: `python -m benchmarks.proxy`.

The stubs call back and sign their tickets as real engines do. D's first token waits for its pairing, and for a prefill
that begins when P gets the request. With a prefill of no length, the stubs' own callbacks count against the proxy.
"""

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

from harness.serving.proxy import Proxy
from harness.serving.stub_engine import DONE, Call, StubEngine, event
from vllm_ascend_kv.control.trust import SECRET_VARIABLE, Trust

SECRET = "benchmark"
TOKEN = event({"choices": [{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}]})
TOKEN_INTERVAL_SECONDS = 0.2


forking = multiprocessing.get_context("fork")
prefill_began = forking.Value("d", lock=False)


async def prefill(engine: StubEngine, call: Call) -> web.StreamResponse:
    prefill_began.value = time.monotonic()
    await engine.meet(call)
    await asyncio.sleep(call.body["prefill_ms"] / 1000)
    return web.json_response({})


async def generate(engine: StubEngine, call: Call) -> web.StreamResponse:
    if not call.params:
        prefill_began.value = time.monotonic()
    stream = await call.open_stream()
    await engine.meet(call)
    while time.monotonic() < prefill_began.value + call.body["prefill_ms"] / 1000:
        pass  # The event loop's timers are only good to a millisecond.
    await stream.write(TOKEN)
    for _ in range(call.body["max_tokens"] - 1):
        await asyncio.sleep(TOKEN_INTERVAL_SECONDS)
        await stream.write(TOKEN)
    await stream.write_eof(DONE)
    return stream


def run_stub(role: str, parent: Connection) -> None:
    async def serve() -> None:
        engine = await StubEngine(role, Trust(SECRET), keep_calls=False).start()
        engine.behaviour = prefill if role == "prefill" else generate
        parent.send(engine.url)
        await asyncio.Event().wait()

    uvloop.run(serve())


def start_stub(role: str) -> str:
    ours, theirs = multiprocessing.Pipe()
    forking.Process(target=run_stub, args=(role, theirs), daemon=True).start()
    return str(ours.recv())


async def stream(session: aiohttp.ClientSession, url: str, prompt: str, tokens: int, prefill_ms: int = 0) -> float:
    """Returns the seconds to the first token."""
    body = msgspec.json.encode({"prompt": prompt, "max_tokens": tokens, "stream": True, "prefill_ms": prefill_ms})
    start = time.perf_counter()
    async with session.post(f"{url}/v1/completions", data=body) as response:
        first = await response.content.readany()
        elapsed = time.perf_counter() - start
        answer = first + await response.read()
    if answer != TOKEN * tokens + DONE:
        raise RuntimeError(f"Wrong answer: {answer[:300]!r}")
    return elapsed


async def measure_latency(session: aiohttp.ClientSession, proxy: Proxy, decode_url: str, requests: int) -> Table:
    table = Table("prompt", "prefill", "one engine", "through the proxy", "added", "added at p99")
    table.title = "Median ms to the first token"
    for kib, prefill_ms in ((4, 10), (128, 10), (4, 0)):
        times: dict[str, list[float]] = {decode_url: [], proxy.url: []}
        for index in range(requests):
            for url, samples in times.items():
                samples.append(1000 * await stream(session, url, f"{index:8}" * 128 * kib, 1, prefill_ms))
                await asyncio.sleep(0.002)  # Lets the request's tail end, so that the next one meets idle servers.
        direct, proxied = (statistics.quantiles(samples, n=100) for samples in times.values())
        figures = (direct[49], proxied[49], proxied[49] - direct[49], proxied[98] - direct[98])
        table.add_row(f"{kib} KiB", f"{prefill_ms} ms", *(f"{figure:.2f}" for figure in figures))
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


def main(requests: int = 300, streams: int = 1000, waves: int = 6) -> None:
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
