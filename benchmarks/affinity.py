"""How much KV each router moves for conversations, with two P and two D: `python -m benchmarks.affinity PATH`.

PATH is the conversation trace of `benchmarks.store`, which is replayed at 1/32 of its lengths. The routers take turns
on the same engines, each with other words for the same prompts, so that none finds what another has cached.
"""

import contextlib
import itertools
import json
import statistics
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table

from benchmarks.store import best_hits, scaled_slice
from harness.serving.engines import Engine, complete, start_all
from harness.serving.evidence import eventually, handoff_config
from harness.serving.models import SMALL_VOCAB_SIZE, model_path
from harness.serving.proxy import Proxy
from harness.serving.vllm_router import running_vllm_router

ANSWER_TOKENS = 11  # The trace's mean, at this scale.
FIRST_WORD = 300  # The tokenizer splits words that begin with its special ones, t1 and t2.
FLAGS = ("--served-model-name", "m", "--max-model-len", 4096, "--kv-cache-memory-bytes", 512 * 2**20)
ROUTERS = {  # Each with the number of its processes, which get the requests in turn.
    "vllm-router, cache_aware": (partial(running_vllm_router, args=["--log-level=error"]), 1),
    "Ours, --no-decode-affinity": (partial(Proxy, args=["--no-decode-affinity"]), 1),
    "Ours": (Proxy, 1),
    "Ours, two proxies": (Proxy, 2),
    "Ours, --local-prefill-tokens 64": (partial(Proxy, args=["--local-prefill-tokens=64"]), 1),
}


def first_token_seconds(url: str, prompt: str) -> float:
    body = {"model": "m", "prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    start = time.perf_counter()
    with urllib.request.urlopen(request, timeout=300) as response:
        answer, seconds = response.readline(), time.perf_counter() - start
        if b'"finish_reason":"length"' not in (answer := answer + response.read()):
            raise RuntimeError(f"Wrong answer: {answer[-300:]!r}")
    return seconds


def counters(prefill: list[Engine], decode: list[Engine]) -> Iterator[float]:
    """Tokens moved, computed by P and computed by D, and each D's requests."""
    for engine in prefill + decode:
        eventually(lambda engine=engine: not engine.metric("vllm:kv_cache_usage_perc"))
    yield sum(d.metric("ascend_kv_tokens_total", path="handoff") for d in decode)
    for engines in (prefill, decode):
        yield sum(each.metric("vllm:prompt_tokens_by_source_total", source="local_compute") for each in engines)
    yield from (d.metric("vllm:request_success_total") for d in decode)


def main(path: Path, requests: int = 300, every: int = 40, clients: int = 4) -> None:
    """Replays the first `requests` of every n-th conversation."""
    prompts = scaled_slice(path, requests, every)
    total = sum(map(len, prompts))
    table = Table("router", "moved", "P computed", "D computed", "requests of each D", "first token, ms", "p90", "s")
    table.title = f"{len(prompts)} requests, {total} tokens, of which {total - best_hits(prompts)} are new"
    model = model_path("gqa", vocab_size=SMALL_VOCAB_SIZE)
    with contextlib.ExitStack() as stack:
        prefill, decode = (
            [Engine(model, handoff_config(role), *FLAGS) for _ in "ab"] for role in ("producer", "consumer")
        )
        for engine in start_all(*prefill, *decode):
            stack.callback(engine.stop)
            complete(engine.url, [FIRST_WORD] * 100)
        for shift, (name, (start, processes)) in enumerate(ROUTERS.items()):
            words = SMALL_VOCAB_SIZE - FIRST_WORD
            texts = [" ".join(f"t{FIRST_WORD + (token + shift) % words}" for token in prompt) for prompt in prompts]
            with contextlib.ExitStack() as own, ThreadPoolExecutor(clients) as threads:
                engines = [p.url for p in prefill], [d.url for d in decode]
                urls = [own.enter_context(start(*engines)).url for _ in range(processes)]
                time.sleep(2)  # For the first health checks.
                before, began = list(counters(prefill, decode)), time.monotonic()
                times = [1000 * each for each in threads.map(first_token_seconds, itertools.cycle(urls), texts)]
                seconds = time.monotonic() - began
            *tokens, first, second = (new - old for new, old in zip(counters(prefill, decode), before, strict=True))
            timing = statistics.median(times), statistics.quantiles(times, n=10)[-1], seconds
            figures = [f"{each:,.0f}" for each in tokens] + [f"{first:.0f}, {second:.0f}"]
            table.add_row(name, *figures, *(f"{each:.0f}" for each in timing))
    Console(width=140).print(table)


if __name__ == "__main__":
    typer.run(main)
