"""The store beside vLLM's MooncakeStoreConnector and no connector, on real engines with the KV-heavy model.

Usage: python -m benchmarks.store hits [--rounds N] [--options JSON]
       python -m benchmarks.store trace PATH [--requests N] [--options JSON]

hits   Time to first token of a prompt that is cold, in the pool, or in the host tier. The engines take turns.
trace  Replays whole conversations over two engines in turn, one request at a time, at 1/32 of their length.
       PATH is conversation_trace.jsonl, which the authors of Mooncake (Moonshot AI and Tsinghua University) released
       with their FAST'25 paper: github.com/kvcache-ai/Mooncake, FAST25-release/traces/, Apache-2.0.

Both stores use a Mooncake pool in a process of its own, over loopback TCP, and the same cache layout.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import psutil
from rich.console import Console
from rich.table import Table

from harness.serving.engines import STEADY_MALLOC, Engine, complete, free_port, random_prompt, start_all, token_ids
from harness.serving.pool import PoolServers, store_config

NONE, PEER, OURS = "no connector", "vLLM's MooncakeStoreConnector", "AscendKVStoreConnector"
HIT_TOKENS = 1024
TRACE_BLOCK, SCALED_BLOCK = 512, 16
EVERY_NTH_CONVERSATION = 100


def warm_pool(stack, mebibytes):
    """Its memory is touched once, since page faults would slow whoever writes first."""
    pool = stack.enter_context(PoolServers(f"{mebibytes}MB"))
    client, filler = pool.client(), bytes(8 << 20)
    for number in range(mebibytes // 8):
        client.put(str(number), filler)
    client.remove_all(True)
    return pool, client


def launch(stack, contender, pool, options, *flags):
    config, env = None, {}
    if contender == OURS:
        config = store_config(master=pool.address, **options)
    elif contender == PEER:
        settings = {"mode": "standalone-store", "global_segment_size": 0, "local_buffer_size": "64MB"}
        settings |= {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp", "master_server_address": pool.address}
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "mooncake.json")
        path.write_text(json.dumps(settings))
        config = store_config(connector="MooncakeStoreConnector", lookup_rpc_port=free_port())
        env = {"MOONCAKE_CONFIG_PATH": path, "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": 65535}
    flags = "--dtype", "bfloat16", "--kv-cache-memory-bytes", 320 << 20, *flags
    engine = Engine("kv_heavy", config, *flags, layout="fused", env=env | STEADY_MALLOC)
    stack.callback(engine.stop)
    return engine


def first_token(engine, prompt):
    started = time.perf_counter()
    answer = complete(engine.url, prompt, max_tokens=1)
    return time.perf_counter() - started, token_ids(answer)


def wait_for_saves(pool):
    """So that they slow no other contender's turn."""
    owner, before = psutil.Process(pool.owner.pid), None
    while before != (before := owner.cpu_times()):
        time.sleep(0.25)


def loaded_tokens(engine):
    return engine.metric("vllm:external_prefix_cache_hits_total")


def hits(arguments, stack):
    pool, client = warm_pool(stack, 512)
    options = {"host_size": "256MiB", **arguments.options}  # Small, so that warming up touches all of it.
    flags = "--block-size", 128, "--no-enable-prefix-caching"
    contenders = NONE, PEER, PEER, OURS, OURS
    plain, peer, peer2, ours, ours2 = start_all(*(launch(stack, name, pool, options, *flags) for name in contenders))
    cold = [("cold, no connector", plain), ("cold, peer", peer), ("cold, ours", ours)]
    warm = [("pool hit, peer", peer2), ("pool hit, ours", ours2), ("host hit, ours", ours)]
    seconds, agreed = defaultdict(list), defaultdict(int)
    for number in range(-2, arguments.rounds):
        prompt, answers = random_prompt(HIT_TOKENS + 1, seed=number + 2), {}
        client.remove_all(True)
        for cases in (cold, warm):
            for name, engine in cases[number % 3 :] + cases[: number % 3]:
                before = loaded_tokens(engine)
                elapsed, answers[name] = first_token(engine, prompt)
                wait_for_saves(pool)
                loaded = loaded_tokens(engine) - before
                if number >= 0:
                    assert loaded == (HIT_TOKENS if cases is warm else 0), f"{name} loaded {loaded} tokens"
                    seconds[name].append(elapsed)
        for name in answers if number >= 0 else ():
            agreed[name] += answers[name] == answers["cold, no connector"]
    table = Table("Case", "Median ms", "Range", "Against", "Median ratio", "Same token")
    for name, _ in cold + warm:
        baseline = "cold, no connector" if name.startswith("cold") else "pool hit, peer"
        ratio = statistics.median(a / b for a, b in zip(seconds[name], seconds[baseline], strict=True))
        times = [1000 * each for each in seconds[name]]
        columns = f"{statistics.median(times):.0f}", f"{min(times):.0f}-{max(times):.0f}", baseline, f"{ratio:.2f}"
        table.add_row(name, *columns, f"{agreed[name]}/{arguments.rounds}")
    return table


def scaled_slice(path, count, every=EVERY_NTH_CONVERSATION):
    """The first `count` requests of every n-th conversation. A request's second block tells its conversation."""
    numbers, prompts = {}, []
    for row in map(json.loads, Path(path).read_text().splitlines()):
        if numbers.setdefault(tuple(row["hash_ids"][:2]), len(numbers)) % every == 0:
            tokens = [token for block in row["hash_ids"] for token in random_prompt(SCALED_BLOCK, block)]
            prompts.append(tokens[: min(2047, -(-row["input_length"] * SCALED_BLOCK // TRACE_BLOCK))])
    return prompts[:count]


def best_hits(prompts):
    """With one cache that forgets nothing."""
    seen, tokens = set(), 0
    for prompt in prompts:
        prefixes = [tuple(prompt[:end]) for end in range(SCALED_BLOCK, len(prompt) + 1, SCALED_BLOCK)]
        tokens += min(SCALED_BLOCK * len(seen.intersection(prefixes)), len(prompt) - 1)
        seen.update(prefixes)
    return tokens


def trace(arguments, stack):
    prompts = scaled_slice(arguments.path, arguments.requests)
    total = sum(map(len, prompts))
    table = Table(
        "Contender", "Hit rate", "Mean ms", "Median ms", "p90 ms", title=f"{len(prompts)} requests, {total} tokens"
    )
    pool, client = warm_pool(stack, max(16, total // 8))  # Room for every token's 128 KiB.
    for contender in (NONE, PEER, OURS):
        with ExitStack() as own:
            client.remove_all(True)
            options = {"host_size": "512MiB", **arguments.options}
            engines = start_all(*(launch(own, contender, pool, options) for _ in range(2)))
            for engine in engines:
                first_token(engine, [1, 2, 3])
            times = []
            for turn, prompt in enumerate(prompts):
                times.append(1000 * first_token(engines[turn % 2], prompt)[0])
                if contender != NONE:  # In the trace, the requests of so few conversations are many seconds apart.
                    wait_for_saves(pool)
            found = sum(loaded_tokens(engine) + engine.metric("vllm:prefix_cache_hits_total") for engine in engines)
        print(f"{contender}: {sum(times) / 1000:.1f} s", file=sys.stderr)
        figures = statistics.mean(times), statistics.median(times), statistics.quantiles(times, n=10)[-1]
        table.add_row(contender, f"{found / total:.1%}", *(f"{each:.0f}" for each in figures))
    table.add_row("the best that the slice allows", f"{best_hits(prompts) / total:.1%}")
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run in (hits, trace):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        command.add_argument("--options", type=json.loads, default={}, help="further options of our store")
    commands.choices["hits"].add_argument("--rounds", type=int, default=9)
    commands.choices["trace"].add_argument("path")
    commands.choices["trace"].add_argument("--requests", type=int, default=40)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        Console(width=120).print(arguments.run(arguments, stack))


if __name__ == "__main__":
    main()
