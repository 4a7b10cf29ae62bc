"""Models a hit of 8,192 tokens in the pool and in the host tier, for our store and vllm-ascend's. No NPU is used."""

import argparse
import dataclasses
import os

from benchmarks.ascend import command
from benchmarks.ascend.cases import CASES
from benchmarks.ascend.hits import measure
from benchmarks.ascend.hits.contenders import OURS, PEERS, POOL_LINKS

STORES = (OURS, *PEERS)
HIT_CASES = [case for case in CASES if case.prefill_ranks == 1 and not case.is_c8]  # The rest are conversions.


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks.ascend.hits", description=__doc__)
    command.add_flags(parser, HIT_CASES, POOL_LINKS, STORES)
    parser.add_argument("--repeats", type=command.positive(int), default=5, help="hits for each median (default: 5)")
    return parser.parse_args()


def main():
    options, rows = parse(), []
    board = command.prepared_board()
    links = [link for link in POOL_LINKS if link.name in options.link]
    stores = [store for store in STORES if store.name in options.only]
    for case in (case for case in HIT_CASES if case.name in options.case):
        case = dataclasses.replace(case, layers=options.layers or case.layers, is_dense=options.dense)
        rows += measure.measure(case, links, stores, board, options.repeats)
    return command.finish(rows, options, measure.markdown, OURS.name)


if __name__ == "__main__":
    os._exit(main())  # Triton would list what it leaks at exit.
