"""Stock vLLM, restoring, and restoring with pausing, on real engines whose KV cache is too small for their load.

Usage: python -m benchmarks.preemption [--model NAME] [--rounds N] [--requests N] [--prompt N] [--output N] [--blocks N]

The engines take turns, and each figure is the median over the rounds. Recomputed tokens come from vLLM's own log of
each step, less what the requests need. Exits non-zero if an answer differs from stock vLLM's, or if restoring
does not recompute at least 10 times fewer tokens.
"""

import argparse
import contextlib
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.compare.client import difference, stream
from harness.serving.engines import LOGPROB_TOLERANCE, Engine, random_prompt, start_all

BLOCK_SIZE = 16
STORE = {"kv_connector": "AscendKVStoreConnector", "kv_role": "kv_both"}
STEP = re.compile(r"(\d+) context tokens, \d+ generation requests, (\d+) generation tokens")


def start_engines(args):
    flags = ["--num-gpu-blocks-override", args.blocks, "--max-model-len", args.prompt + args.output]
    flags += ["--enable-logging-iteration-details"]
    pausing = ["--scheduler-cls", "vllm_ascend_kv.PausingScheduler"]
    cap = {"ASCEND_KV_MAX_STEP_CONTEXT": args.blocks * BLOCK_SIZE * 3 // 4}
    return {
        "stock vLLM": Engine(args.model, None, *flags),
        "restoring": Engine(args.model, STORE, *flags),
        "restoring and pausing": Engine(args.model, STORE, *flags, *pausing, env=cap),
    }


def totals(engine):
    return {
        "preemptions": engine.metric("vllm:num_preemptions_total"),
        "pauses": engine.metric("ascend_kv_pauses_total"),
        "restored": engine.metric("ascend_kv_restored_tokens_total"),
        "recomputed": sum(int(context) + int(generated) for context, generated in STEP.findall(engine.log())),
    }


def measure(engine, prompts, output):
    """Send every request at once. Returns the answers and a row of figures."""
    before, started = totals(engine), time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: stream(engine.url, prompt, output), prompts))
    seconds = time.perf_counter() - started
    row = {name: total - before[name] for name, total in totals(engine).items()}
    row["recomputed"] -= sum(len(prompt) + output - 1 for prompt in prompts)
    gaps = np.concatenate([np.diff(answer.times) for answer in answers]) * 1000
    return answers, row | {
        "tokens/s": len(prompts) * output / seconds,
        "p50 gap ms": np.median(gaps),
        "p99 gap ms": np.percentile(gaps, 99),
        "worst gap ms": gaps.max(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gqa")
    for name, default in {"rounds": 3, "requests": 24, "prompt": 320, "output": 320, "blocks": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        engines = start_engines(args)
        for engine in start_all(*engines.values()):
            stack.enter_context(engine)
        rows = {name: [] for name in engines}
        for number in range(args.rounds):
            prompts = [random_prompt(args.prompt, number * args.requests + seed) for seed in range(args.requests)]
            results = {name: measure(engine, prompts, args.output) for name, engine in engines.items()}
            for name, (answers, row) in results.items():
                rows[name].append(row)
                if max(map(difference, answers, results["stock vLLM"][0])) > LOGPROB_TOLERANCE:
                    sys.exit(f"The answers of {name} differ from stock vLLM's.")

    medians = {name: {key: np.median([row[key] for row in each]) for key in each[0]} for name, each in rows.items()}
    stock = medians["stock vLLM"]
    print(" " * 22 + "".join(f"{column:>14}" for column in stock) + "  tokens/s by round")
    for name, row in medians.items():
        by_round = " ".join(f"{each['tokens/s']:.0f}" for each in rows[name])
        print(f"{name:22}" + "".join(f"{figure:14.0f}" for figure in row.values()) + f"  {by_round}")
    if not stock["preemptions"]:
        sys.exit("Stock vLLM preempted nothing: use fewer blocks or more requests.")
    ratio = stock["recomputed"] / max(medians["restoring"]["recomputed"], 1)
    print(f"Restoring recomputed {ratio:.1f} times fewer tokens.")
    sys.exit(bool(ratio < 10))


if __name__ == "__main__":
    main()
