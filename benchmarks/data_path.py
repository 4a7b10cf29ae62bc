"""KV from one process to another, beside Mooncake used directly, on two NPUs if there are any.

Usage: python -m benchmarks.data_path [fragments] [sharding] [latency] [planning] [--mib N] [--rounds N]

fragments  Shuffled blocks through the mover, as one contiguous Mooncake read, and as Mooncake's scattered batches.
sharding   A token-major GQA cache from four ranks to one, beside equal TP. One read for each layer and rank.
latency    One small read at a time.
planning   Plans for a 61-layer request, by prompt length.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.memory.describing import LayerSpec, describe, regions_of
from vllm_ascend_kv.memory.device import npu_count, open_device
from vllm_ascend_kv.memory.layout import Axis, CacheGroup, Layer, Layout, TensorView
from vllm_ascend_kv.memory.plan import Plan
from vllm_ascend_kv.memory.planner import Planner
from vllm_ascend_kv.memory.routes import find_routes
from vllm_ascend_kv.options.connectors import HandoffOptions
from vllm_ascend_kv.transport.mooncake_engine import shared_engine
from vllm_ascend_kv.transport.mover import Mover

HOST = "127.0.0.1"
FRAGMENTS = [4 << 10, 16 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 2 << 20]
LAYERS, HEADS, HEAD_SIZE, BLOCK_TOKENS = 8, 8, 128, 128
TOKEN_BYTES = LAYERS * 2 * HEADS * HEAD_SIZE * 2
MOONCAKE_BATCH = 1024


class Worker:
    """One rank of `ranks`, with room for twice the bytes that are moved. Each element tells where it belongs."""

    def __init__(self, arguments, rank=0, ranks=1, serves=False):
        self.device = open_device((1 + rank) % max(1, npu_count()) if serves else 0)
        blocks, heads = 2 * (arguments.mib << 20) // (TOKEN_BYTES * BLOCK_TOKENS), HEADS // ranks
        shape = LAYERS, 2, blocks, BLOCK_TOKENS, heads, HEAD_SIZE
        if self.device.kind == "cpu":  # Like vLLM's own cache, and unlike our buffers, this has no huge pages.
            self.cache = torch.empty(shape, dtype=torch.int16)
        else:
            self.cache = self.device.allocate(2 * int(np.prod(shape))).tensor.view(torch.int16).view(shape)
        self.cache.copy_(contents(blocks)[..., rank * heads : (rank + 1) * heads, :])
        self.device.record_event().synchronize()
        specs = {f"layer.{index}": LayerSpec(0, heads, rank, ranks) for index in range(LAYERS)}
        self.layouts, self.start, self.blocks = {}, self.cache.data_ptr(), blocks
        for size in (BLOCK_TOKENS, 16):
            layers = self.cache.view(LAYERS, 2, -1, size, heads, HEAD_SIZE)
            caches = {name: tuple(layer) for name, layer in zip(specs, layers, strict=True)}
            self.layouts[size] = describe(caches, specs, [CacheGroup(size)], layers.shape[2])
        regions = regions_of([self.cache], self.device.kind == "npu")
        memory = self.device, regions, [self.cache], self.layouts[BLOCK_TOKENS]
        options = HandoffOptions(transport=arguments.transport)
        self.mover = Mover(options, HOST, Trust(None), *memory, serves=serves, reads=not serves)
        self.engine = shared_engine(HOST, self.device)
        self.engine.register(regions)

    def read(self, reads):
        """Issue (peer, plans) pairs at once, and wait for all."""
        futures = [Future() for _ in reads]
        for future, (peer, plans) in zip(futures, reads, strict=True):
            self.mover.read(peer.endpoint, plans, future.set_result)
        for future in futures:
            if error := future.result():
                raise error

    def clear(self):
        self.cache.zero_()
        self.device.record_event().synchronize()


def contents(blocks):
    shape = LAYERS, 2, blocks, BLOCK_TOKENS, HEADS, 1
    values = torch.randint(1, 1 << 15, shape, dtype=torch.int16, generator=torch.Generator().manual_seed(0))
    return values.expand(*shape[:-1], HEAD_SIZE)


def serve(pipe, arguments, rank, ranks):
    torch.set_num_threads(1)
    worker = Worker(arguments, rank, ranks, serves=True)
    name, endpoint = worker.engine.name, worker.mover.endpoint
    pipe.send(SimpleNamespace(name=name, endpoint=endpoint, layouts=worker.layouts, start=worker.start))
    pipe.poll(None)
    worker.mover.close()


@contextmanager
def serving(arguments, rank=0, ranks=1):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, arguments, rank, ranks), daemon=True)
    process.start()
    theirs.close()
    with ours:
        yield ours.recv()
    process.join()


def timed(functions, rounds):
    """Seconds of each function in each round, taken in turns so that other load falls on all alike."""
    seconds = [[] for _ in functions]
    for turn in range(rounds):
        for index in np.random.default_rng(turn).permutation(len(functions)):
            start = time.perf_counter()
            functions[index]()
            seconds[index].append(time.perf_counter() - start)
    return [np.array(row) for row in seconds]


def ratio(baseline, seconds):
    low, middle, high = statistics.quantiles(baseline / seconds, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def scattered(peer, worker, fragment, nbytes):
    rng = np.random.default_rng(fragment)
    source, target = (rng.permutation(worker.cache.nbytes // fragment)[: nbytes // fragment] for _ in range(2))
    plan = Plan(peer.start + source * fragment, worker.start + target * fragment, np.full(len(source), fragment))
    return plan, source, target


def read_with_mooncake(worker, peer, plan):
    for first in range(0, len(plan), MOONCAKE_BATCH):
        part = plan[first : first + MOONCAKE_BATCH]
        runs = part.target.tolist(), part.source.tolist(), part.length.tolist()
        assert worker.engine.raw.batch_transfer_sync_read(peer.name, *runs) == 0


def fragments(arguments, worker, peer):
    nbytes, raw = arguments.mib << 20, worker.engine.raw
    expected = contents(worker.blocks).contiguous()

    def contiguous_blocking():
        assert raw.transfer_sync_read(peer.name, worker.start, peer.start, nbytes) == 0

    def contiguous_polled():  # The blocking call spins, which slows it where cores are few.
        transfer = raw.batch_transfer_async_read(peer.name, [worker.start], [peer.start], [nbytes])
        while not (status := raw.transfer_check_status(transfer)):
            time.sleep(0.0005)
        assert status == 1

    table = Table("Fragment (KiB)", "Ours (GB/s)", "Ours / blocking", "Ours / polled", "Batch / blocking")
    table.title = f"{arguments.mib} MiB against one contiguous read, blocking or polled: medians (quartiles)"
    for fragment in FRAGMENTS:
        plan, source, target = scattered(peer, worker, fragment, nbytes)
        worker.clear()
        worker.read([(peer, [plan])])
        landed = worker.cache.cpu().view(-1, fragment // 2)[target]
        assert torch.equal(landed, expected.view(-1, fragment // 2)[source]), f"wrong bytes at {fragment}"
        share = min(len(plan), MOONCAKE_BATCH)  # Small fragments are slow enough to time on a part.
        functions = [
            lambda plan=plan: worker.read([(peer, [plan])]),
            contiguous_blocking,
            contiguous_polled,
            lambda part=plan[:share]: read_with_mooncake(worker, peer, part),
        ]
        ours, blocking, polled, batch = timed(functions, arguments.rounds)
        ratios = ratio(blocking, ours), ratio(polled, ours), ratio(blocking, batch * len(plan) / share)
        table.add_row(str(fragment >> 10), f"{nbytes / np.median(ours) / 1e9:.2f}", *ratios)
    return table


def checked_hand_off(worker, peers, block_tokens, tokens):
    """A function that plans and moves one request."""
    layout, rng = worker.layouts[block_tokens], np.random.default_rng(0)
    theirs, ours = (1 + rng.permutation(layout.num_blocks - 1)[: tokens // block_tokens] for _ in range(2))
    routes = find_routes([peer.layouts[block_tokens] for peer in peers], layout)

    def hand_off():
        planner = Planner([theirs], [ours], tokens)
        by_read = groupby(routes, lambda route: (route.target_layer, route.rank))
        worker.read([(peers[rank], planner.plans(some, 0, tokens)) for (_, rank), some in by_read])

    worker.clear()
    hand_off()
    shape = LAYERS, 2, -1, block_tokens, HEADS, HEAD_SIZE
    landed, expected = worker.cache.cpu().view(shape), contents(worker.blocks).view(shape)
    assert torch.equal(landed[:, :, ours], expected[:, :, theirs]), "wrong bytes"
    return hand_off


def sharding(arguments, worker, peer):
    tokens = (arguments.mib << 20) // TOKEN_BYTES
    table = Table("Block", "TP 1 to 1 (GB/s)", "TP 4 to 1 (GB/s)", "Ratio", title=f"{tokens} tokens, {LAYERS} layers")
    with ExitStack() as stack:
        four = [stack.enter_context(serving(arguments, rank, 4)) for rank in range(4)]
        for block_tokens in worker.layouts:
            functions = [checked_hand_off(worker, peers, block_tokens, tokens) for peers in ([peer], four)]
            equal, unequal = timed(functions, 2 * arguments.rounds)
            speeds = (f"{tokens * TOKEN_BYTES / np.median(seconds) / 1e9:.2f}" for seconds in (equal, unequal))
            table.add_row(str(block_tokens), *speeds, ratio(equal, unequal))
    return table


def latency(arguments, worker, peer):
    table = Table("Runs", "KiB each", "Ours (µs)", "Mooncake's batch (µs)", title="One read: medians")
    for runs, fragment in ((2, 4 << 10), (2, 256 << 10), (16, 4 << 10), (16, 32 << 10), (128, 4 << 10)):
        plan, _, _ = scattered(peer, worker, fragment, runs * fragment)
        functions = [
            lambda plan=plan: worker.read([(peer, [plan])]),
            lambda plan=plan: read_with_mooncake(worker, peer, plan),
        ]
        medians = (f"{np.median(seconds) * 1e6:.0f}" for seconds in timed(functions, 20 * arguments.rounds))
        table.add_row(str(runs), str(fragment >> 10), *medians)
    return table


def planning(arguments, *_):
    def layout(block_tokens, rank, ranks):
        heads = HEADS // ranks
        row = Axis(block_tokens, heads * 256)
        view = [row.count * row.stride, block_tokens, row, Axis(heads, 256), Axis(), 256]
        views = [tuple(TensorView((2 * layer + kv) << 40, "bfloat16", *view) for kv in range(2)) for layer in range(61)]
        layers = tuple(Layer(f"layer.{index}", 0, rank, ranks, pair) for index, pair in enumerate(views))
        return Layout(1 << 16, (CacheGroup(block_tokens),), layers)

    def plan_all(routes, tables, tokens):
        Planner(*tables, tokens).plans(routes, 0, tokens)

    lengths, rng = [32 << 10, 64 << 10, 128 << 10, 256 << 10], np.random.default_rng(0)
    table = Table("TP", "Block", *(f"{tokens >> 10}k tokens" for tokens in lengths), title="Planning 61 layers (ms)")
    for ranks, block_tokens in ((1, 128), (4, 128), (1, 16), (4, 16)):
        routes = find_routes([layout(block_tokens, rank, ranks) for rank in range(ranks)], layout(block_tokens, 0, 1))
        functions = []
        for tokens in lengths:
            tables = [[(1 + rng.permutation(tokens // block_tokens)).tolist()] for _ in range(2)]
            functions.append(lambda r=routes, tables=tables, tokens=tokens: plan_all(r, tables, tokens))
        medians = (f"{np.median(seconds) * 1e3:.2f}" for seconds in timed(functions, arguments.rounds))
        table.add_row(f"{ranks} to 1", str(block_tokens), *medians)
    return table


def main():
    parts = {part.__name__: part for part in (fragments, sharding, latency, planning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all by default")
    parser.add_argument("--mib", type=int, default=128, choices=[2**n for n in range(4, 11)], help="MiB in each move")
    parser.add_argument("--rounds", type=int, default=9, choices=range(2, 1000), metavar="N")
    parser.add_argument("--transport", default="mooncake", choices=["mooncake", "hccl", "datadist"], help="ours")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"{min(unknown)!r} is none of {', '.join(parts)}")
    torch.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["vllm_ascend_kv.transport.mover"])
    with serving(arguments) as peer:
        worker = Worker(arguments)
        for name in arguments.parts or parts:
            Console().print(parts[name](arguments, worker, peer))
        worker.mover.close()


if __name__ == "__main__":
    main()
