"""The connector without a model: time in a layer hook, and growth with prompt length, requests and peers.

vLLM's real scheduler, our workers and Mooncake run in this process.
"""

import contextlib
import statistics
import time
import tracemalloc

from benchmarks.compare.client import WrongAnswer, fresh_prompt
from harness.rig.engine import RigEngine, run
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import both_at_once
from harness.serving.evidence import handoff_config

LAYER_SECONDS = 0.001
# Tokens, requests and peers. Each is measured again with one of the three multiplied by ten.
SCALING = {"tokens": (400, 8, 1), "requests": (64, 12, 1), "peers": (64, 20, 2)}


class Hooks(RigEngine):
    """An in-process engine for timing the layer hooks. Its layers call the hooks and compute nothing."""

    layer_seconds = 0

    def __init__(self, role, layers):
        settings = {"num_blocks": 2200, "max_batched_tokens": 4096, "max_num_seqs": 256, "prefix_caching": False}
        super().__init__(handoff_config(role), layers=layers_of(*["full"] * layers, heads=1), **settings)
        self.hook_seconds = []

    def _run_layer(self, rank, layer, batch):
        if self.layer_seconds:
            time.sleep(self.layer_seconds)  # Like a kernel, this lets go of the GIL.
        start = time.perf_counter()
        rank.connector.wait_for_layer_load(layer.name)
        rank.connector.save_kv_layer(layer.name, None, None)
        self.hook_seconds.append(time.perf_counter() - start)


def _hand_off(p, decoders, tokens, requests):
    before = sum(d.metric("tokens_total", "handoff") for d in decoders)
    for index in range(requests):
        both_at_once(p, decoders[index % len(decoders)], fresh_prompt(tokens), max_tokens=1)
    run(p, *decoders)
    if sum(d.metric("tokens_total", "handoff") for d in decoders) - before != requests * (tokens - 1):
        raise WrongAnswer("D did not load every token")


def hook(repeats):
    """Yields the median µs in both of a layer's hooks, for steps of several sizes."""
    with Hooks("producer", 32) as p, Hooks("consumer", 32) as d:
        p.layer_seconds = LAYER_SECONDS
        for _ in range(repeats):
            for requests in (1, 4, 16, 64):
                p.hook_seconds.clear()
                _hand_off(p, [d], 32, requests)
                yield {"requests": requests, "microseconds": 1e6 * statistics.median(p.hook_seconds)}


def scaling(repeats):
    """Yields the CPU time of all threads, and the peak of Python's and NumPy's allocations."""
    with contextlib.ExitStack() as stack:
        p = stack.enter_context(Hooks("producer", 8))
        decoders = [stack.enter_context(Hooks("consumer", 8)) for _ in range(10 * SCALING["peers"][2])]
        _hand_off(p, decoders, 32, len(decoders))
        for _ in range(repeats):
            for position, (dimension, sizes) in enumerate(SCALING.items()):
                for factor in (1, 10):
                    tokens, requests, peers = (size * factor if i == position else size for i, size in enumerate(sizes))
                    start = time.process_time()
                    _hand_off(p, decoders[:peers], tokens, requests)
                    milliseconds = 1000 * (time.process_time() - start)
                    tracemalloc.start()
                    _hand_off(p, decoders[:peers], tokens, requests)
                    kib = tracemalloc.get_traced_memory()[1] / 1024
                    tracemalloc.stop()
                    yield {"dimension": dimension, "size": sizes[position] * factor, "ms": milliseconds, "kib": kib}
