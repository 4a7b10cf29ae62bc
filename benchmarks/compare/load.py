"""Many requests at once: a burst from `vllm bench serve`, and arrivals at a D that is already decoding."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.compare import processes
from benchmarks.compare.client import Answer, WrongAnswer, check_answer, fresh_prompt, must_load, stream
from benchmarks.compare.contenders import SINGLE
from benchmarks.compare.fleet import ENGINE_ENV, in_turn
from benchmarks.compare.latency import intervals
from harness.serving.engines import post, run_vllm
from harness.serving.evidence import eventually

REQUESTS, OUTPUT_TOKENS = 16, 4
# `vllm bench serve` keeps only text, and in bfloat16 a near tie may go either way. With wrong KV none would agree.
MIN_AGREEMENT = 0.6
STREAMS, QUIET_STEPS = 2, 12


def burst(fleet, model, length, repeat):
    """Yields a sample for each deployment. All get the same prompts, at once, after their caches are shuffled."""
    seed, results = random.getrandbits(31), {}
    for deployment in in_turn(fleet, repeat):
        for url in deployment.urls:
            eventually(lambda url=url: post(f"{url}/reset_prefix_cache", {})["success"])
        with must_load(deployment, REQUESTS * (length - 2)):  # vLLM leaves room for a special token.
            results[deployment.name] = _bench_serve(deployment, model, length, seed)
    for name, result in results.items():
        pairs = zip(result["generated_texts"], results[SINGLE]["generated_texts"], strict=True)
        agreement = statistics.mean(bool(ours) and ours[:3] == theirs[:3] for ours, theirs in pairs)
        if result["completed"] != REQUESTS or agreement < MIN_AGREEMENT:
            raise WrongAnswer(f"{name}: {agreement:.0%} of the answers begin rightly; errors: {set(result['errors'])}")
        figures = {"median": result["median_ttft_ms"], "p99": result["p99_ttft_ms"]}
        yield {"name": name, "length": length, **figures, "rate": result["request_throughput"], "agreement": agreement}


def _bench_serve(deployment, model, length, seed):
    url = deployment.url
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["bench", "serve", f"--base-url={url}", f"--model={model}", f"--seed={seed}", "--temperature=0"]
        arguments += ["--dataset-name=random", f"--random-input-len={length}", f"--random-output-len={OUTPUT_TOKENS}"]
        arguments += [f"--num-prompts={REQUESTS}", "--ignore-eos", "--ready-check-timeout-sec=0", "--disable-tqdm"]
        arguments += ["--save-result", "--save-detailed", f"--result-dir={folder}", "--result-filename=result.json"]
        if deployment.engines:
            run_vllm(arguments, ENGINE_ENV)  # Their launcher has imported vLLM already.
        else:
            subprocess.run([Path(sys.executable).with_name("vllm"), *arguments], check=True, stdout=sys.stderr)
        return json.loads((Path(folder) / "result.json").read_text())


def arrivals(fleet, length, repeat):
    """Yields the mean ms between the tokens of running requests: on a quiet D, and while another request arrives."""
    prompts, newcomer = [fresh_prompt(32) for _ in range(STREAMS)], fresh_prompt(length)
    with fleet[0].turn() as single:
        expected = stream(single.url, newcomer, 1)
    for deployment in in_turn(fleet[1:], repeat):
        running, stopped = [Answer() for _ in prompts], []
        with must_load(deployment, length - 1 + STREAMS * 31), ThreadPoolExecutor(STREAMS) as threads:
            streams = [
                threads.submit(stream, deployment.url, prompt, 450, answer, stopped.__len__)
                for prompt, answer in zip(prompts, running, strict=True)
            ]
            try:
                quiet, busy, answer = _watch(deployment, running, newcomer)
            finally:
                stopped.append(True)
            for each in streams:
                each.result()
        check_answer(deployment.name, answer, expected)
        yield {"name": deployment.name, "length": length, "quiet": quiet[0], "busy": busy[0], "net": busy[1] / quiet[1]}


def _watch(deployment, running, newcomer):
    def during(action):
        """The mean interval, and the same without the time that D's model thread was runnable but had no core."""
        start, waited = time.perf_counter(), processes.seconds_waiting(deployment.engines[-1:])
        result = action()
        stop, waited = time.perf_counter(), processes.seconds_waiting(deployment.engines[-1:]) - waited
        times = running[0].times
        eventually(lambda: times[-1] > stop)
        spans = zip(times, intervals(times), strict=False)
        mean = 1000 * statistics.mean(span for began, span in spans if start <= began <= stop)
        return (mean, mean * (1 - waited / (stop - start))), result

    eventually(lambda: all(len(answer.times) > 2 for answer in running))
    enough = len(running[0].times) + QUIET_STEPS
    quiet, _ = during(lambda: eventually(lambda: len(running[0].times) > enough))
    return quiet, *during(lambda: stream(deployment.url, newcomer, 1))
