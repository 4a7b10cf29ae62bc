"""Mixed requests through the proxy to two P and two D engines, while clients leave and engines freeze and restart.

Exits non-zero on a wrong answer, a hang, a held block, or growth in memory, threads or descriptors.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import signal
import sys
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import psutil

from harness.serving.engines import Engine, assert_same_answer, complete, random_prompt, start_all
from harness.serving.evidence import assert_drained, handoff_config, loaded_tokens
from harness.serving.proxy import Proxy

HANG_SECONDS = 120
LIMIT_SECONDS = 3600
FLAGS = ("--max-num-batched-tokens", 128, "--kv-cache-memory-bytes", 16 << 20, "--max-model-len", 512)
ALLOWED_GROWTH = {"memory_mib": 64, "threads": 4, "descriptors": 16}


@dataclass
class Case:
    """A request's body, and a lone engine's answer to it."""

    body: dict[str, Any]
    expected: dict[str, Any]


def make_cases(reference: Engine, count: int, rng: random.Random) -> list[Case]:
    """Far more KV than the caches hold, so most requests need a transfer and some hit a prefix."""
    cases = []
    for index in range(count):
        prompt = random_prompt(rng.choice([1, 15, 16, 17, 33, 100, 200, 400]), index // 2)
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": rng.choice([1, 3, 6])}
        if index % 10 == 0:
            body |= {"n": 2, "temperature": 1, "seed": index}
        elif index % 10 == 1:
            body["prompt"] = [prompt, random_prompt(50, -index)]
        cases.append(Case(body, complete(reference.url, **body)))
    return cases


async def ask(session: aiohttp.ClientSession, url: str, case: Case, rng: random.Random) -> str:
    body = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_tokens_as_token_ids": True, **case.body}
    leaves = rng.random() < 0.15
    if leaves:
        body |= {"stream": rng.random() < 0.5, "max_tokens": 50}
    try:
        async with asyncio.timeout(rng.uniform(0, 0.3) if leaves else HANG_SECONDS):
            async with session.post(f"{url}/v1/completions", json=body) as response:
                reply = await response.read()
    except TimeoutError:
        return "left" if leaves else "hang"
    if leaves:
        return "left"
    if response.status != 200:
        await asyncio.sleep(0.5)
        return f"error {response.status}"
    try:
        assert_same_answer(json.loads(reply), case.expected)
    except AssertionError as error:
        print(f"wrong answer: {error}")
        return "wrong"
    return "right"


async def disturb(engines: list[Engine], restartable: list[Engine], rng: random.Random, counts: Any) -> None:
    await asyncio.sleep(rng.uniform(2, 6))
    if rng.random() < 0.4:
        counts["restarts"] += 1
        await asyncio.to_thread(rng.choice(restartable).restart)
        return
    counts["freezes"] += 1
    (engine := rng.choice(engines)).signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(rng.choice([0.5, 3, 14]))
    finally:
        engine.signal(signal.SIGCONT)


async def load(url: str, engines: list[Engine], cases: list[Case], requests: int, rng: random.Random) -> Any:
    counts: collections.Counter[str] = collections.Counter()
    numbers = iter(range(requests))

    async def client(session: aiohttp.ClientSession) -> None:
        for _ in numbers:
            counts[await ask(session, url, rng.choice(cases), rng)] += 1

    async with aiohttp.ClientSession() as session, asyncio.timeout(LIMIT_SECONDS):
        clients = asyncio.gather(*(client(session) for _ in range(12)))
        while not clients.done():
            await disturb(engines, engines[1::2], rng, counts)
        await clients
    return counts


def resources(pid: int) -> dict[str, int]:
    processes = [parent := psutil.Process(pid), *parent.children(recursive=True)]
    return {
        "memory_mib": sum(process.memory_info().rss for process in processes) >> 20,
        "threads": sum(process.num_threads() for process in processes),
        "descriptors": sum(process.num_fds() for process in processes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settle", type=float, default=70, help="seconds for connections to dead peers to close")
    arguments = parser.parse_args()
    rng, counts, snapshots = random.Random(arguments.seed), collections.Counter[str](), []
    configs = [handoff_config("producer")] * 2 + [handoff_config("consumer", policy=p) for p in ("recompute", "fail")]
    with Engine("gqa") as reference:
        cases = make_cases(reference, 200, rng)
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(e) for e in start_all(*(Engine("gqa", config, *FLAGS) for config in configs))]
        proxy = stack.enter_context(Proxy([p.url for p in engines[:2]], [d.url for d in engines[2:]]))
        survivors = {"P": engines[0].pid, "D": engines[2].pid, "proxy": proxy.process.pid}  # Never restarted.
        for share in (arguments.requests // 4, arguments.requests - arguments.requests // 4):
            counts += asyncio.run(load(proxy.url, engines, cases, share, rng))
            assert_drained(*engines)
            time.sleep(arguments.settle)
            snapshots.append({name: resources(pid) for name, pid in survivors.items()})
            print(dict(counts), snapshots[-1], flush=True)
        print(f"tokens loaded by the surviving D: {(loaded := loaded_tokens(engines[2])):.0f}")
    problems = [f"{counts[kind]} {kind}" for kind in ("wrong", "hang") if counts[kind]]
    problems += [] if loaded else ["no KV moved"]
    problems += [
        f"{name}'s {kind} grew from {snapshots[0][name][kind]} to {snapshots[1][name][kind]}"
        for name in survivors
        for kind, allowed in ALLOWED_GROWTH.items()
        if snapshots[1][name][kind] > snapshots[0][name][kind] + allowed
    ]
    print("; ".join(problems) or "no wrong answer, no hang, no held block, no growth")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
