"""The copier beside one contiguous copy and PyTorch's best formulation, on an NPU if there is one.

Usage: python -m benchmarks.copier [--mib N] [--rounds N]

A gather packs shuffled fragments of a cache into a buffer; a scatter is its reverse. Fragments under 4 KiB are a
quarter of each token's heads, in shuffled blocks of 16 tokens. Everything runs on one thread.
"""

import argparse
import ctypes
import statistics
import time

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from vllm_ascend_kv.memory.copier import Copier
from vllm_ascend_kv.memory.device import Buffer, open_device
from vllm_ascend_kv.memory.plan import Plan, Region, Repeat

FRAGMENTS = [64, 256, 4 << 10, 16 << 10, 128 << 10, 2 << 20]
TOKENS, SLICES = 16, 4


def formulations(fragment, cache, packed):
    """For each direction, the copier's plan and PyTorch's ways of doing the same."""
    tokens, slices = (TOKENS, SLICES) if fragment < 4096 else (1, 1)
    blocks = cache.tensor.view(torch.int64).view(-1, tokens, slices, fragment // 8)[:, :, 0].squeeze(1)
    rows = packed.tensor.view(torch.int64).view(-1, *blocks.shape[1:])
    chosen = np.random.default_rng(0).permutation(len(blocks))[: len(rows)]
    index = torch.from_numpy(chosen).to(rows.device)
    source = cache.region.start + chosen * tokens * slices * fragment
    repeats = (Repeat(tokens, slices * fragment, 0),) if tokens > 1 else ()
    plan = Plan(source, source, np.full_like(source, fragment), repeats).packing(packed.region.start)

    gathers = [
        lambda: torch.index_select(blocks, 0, index, out=rows),
        lambda: torch.ops.aten.index.Tensor_out(blocks, [index], out=rows),
    ]
    scatters = [lambda: blocks.index_copy_(0, index, rows), lambda: blocks.index_put_((index,), rows)]
    if fragment >= 128 << 10:
        pairs = [(row, blocks[block]) for row, block in zip(rows, chosen, strict=True)]
        gathers.append(lambda: [row.copy_(block) for row, block in pairs])
        scatters.append(lambda: [block.copy_(row) for row, block in pairs])
    directions = {"gather": (plan, gathers), "scatter": (plan.reversed(), scatters)}
    return directions, lambda: torch.equal(blocks[index], rows)


def interleaved_seconds(device, functions, rounds):
    """One row for each round, one column for each function."""
    seconds = np.empty((rounds, len(functions)))
    for row in range(rounds):
        for column in np.random.default_rng(row).permutation(len(functions)):
            start = time.perf_counter()
            functions[column]()
            device.record_event().synchronize()
            seconds[row, column] = time.perf_counter() - start
    return seconds


def spread(ratios):
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mib", type=int, default=128, choices=[2**n for n in range(1, 11)], help="MiB in each copy")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    device, nbytes = open_device(), arguments.mib << 20
    cache, packed = device.allocate(SLICES * nbytes), device.allocate(nbytes)
    if device.kind == "cpu":  # Like vLLM's own cache, and unlike our buffers, this has no huge pages.
        memory = torch.empty_like(cache.tensor)
        cache = Buffer(Region(memory.data_ptr(), len(memory)), memory)
    cache.tensor.view(torch.int64).random_()
    copier = Copier(device, [cache.region, packed.region])

    def contiguous():
        if device.kind == "cpu":
            ctypes.memmove(packed.region.start, cache.region.start, nbytes)
        else:
            packed.tensor.copy_(cache.tensor[:nbytes])

    title = f"{arguments.mib} MiB on the {device.kind.upper()}: medians (quartiles)"
    table = Table("Fragment (B)", "Direction", "GB/s", "Speed / contiguous", "Speed / best PyTorch", title=title)
    for fragment in FRAGMENTS:
        directions, agree = formulations(fragment, cache, packed)
        for direction, (plan, peers) in directions.items():
            packed.tensor.view(torch.int64).random_()
            device.record_event().synchronize()
            copier.copy([plan])
            assert agree(), f"wrong bytes after a {direction} of {fragment}-byte fragments"
            functions = [lambda plan=plan: copier.copy([plan]), contiguous, *peers]
            ours, whole, *theirs = interleaved_seconds(device, functions, arguments.rounds).T
            speed, best = nbytes / np.median(ours) / 1e9, min(theirs, key=np.median)
            table.add_row(f"{fragment:,}", direction, f"{speed:.1f}", spread(whole / ours), spread(best / ours))
    Console().print(table)

    tiny = [Plan.of([cache.region.start], [packed.region.start], [64])]
    seconds = interleaved_seconds(device, [lambda: copier.copy(tiny)], 1000)
    print(f"A call that copies 64 bytes takes {np.median(seconds) * 1e6:.1f} µs.")


if __name__ == "__main__":
    main()
