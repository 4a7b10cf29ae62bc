"""Models the hand-off of 8,192 tokens on Ascend's links, for our connector and vllm-ascend's. No NPU is used."""

import argparse
import dataclasses
import itertools
import os

from benchmarks.ascend import command, report
from benchmarks.ascend.cases import AT_ONCE, CASES, Load
from benchmarks.ascend.command import positive
from benchmarks.ascend.contenders import OURS, PEERS
from benchmarks.ascend.costs import LINKS
from benchmarks.ascend.measure import Cell, Entrant

CONTENDERS = (OURS, *PEERS)


def parse(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.ascend", description=__doc__)
    command.add_flags(parser, CASES, LINKS, CONTENDERS)
    for flag, choices in (("--cache", ["fresh", "fragmented"]), ("--requests", [1, AT_ONCE])):
        parser.add_argument(flag, nargs="+", type=type(choices[0]), choices=choices, default=choices)
    parser.add_argument("--repeats", type=positive(int), default=3, help="the most for each measure (default: 3)")
    parser.add_argument("--limit", type=positive(float), default=20, help="seconds for one hand-off (default: 20)")
    parser.add_argument(
        "--pace", type=positive(float), default=4, help=f"ms for a layer, and twice that with {AT_ONCE} (default: 4)"
    )
    return parser.parse_args(arguments)


def cells_of(case, options):
    case = dataclasses.replace(case, layers=options.layers or case.layers, is_dense=options.dense)
    links = [link for link in LINKS if link.name in options.link]
    return [
        Cell(case, link, Load(requests, cache == "fragmented", pace=options.pace / 1000 * min(requests, 2)))
        for link, cache, requests in itertools.product(
            links, dict.fromkeys(options.cache), sorted(set(options.requests))
        )
    ]


def main():
    options, cells = parse(), []
    board = command.prepared_board()
    for case in (case for case in CASES if case.name in options.case):
        cells += (own := cells_of(case, options))
        for contender in (contender for contender in CONTENDERS if contender.name in options.only):
            Entrant(contender, board, options.repeats, options.limit).measure(own)
    return command.finish(list(map(report.row, cells)), options, report.markdown, OURS.name)


if __name__ == "__main__":
    os._exit(main())  # Triton would list what it leaks at exit.
