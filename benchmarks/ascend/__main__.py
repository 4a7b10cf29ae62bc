"""Models the hand-off of 8,192 tokens on Ascend's links, for our connector and vllm-ascend's. No NPU is used."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import sys

from benchmarks.ascend import report
from benchmarks.ascend.board import Board
from benchmarks.ascend.cases import AT_ONCE, CASES, Load
from benchmarks.ascend.contenders import OURS, PEERS
from benchmarks.ascend.costs import LINKS
from benchmarks.ascend.engines import start
from benchmarks.ascend.measure import Cell, Entrant

CONTENDERS = (OURS, *PEERS)


def _positive(kind):
    def number(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError("must be more than 0")
        return value

    return number


def parse(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.ascend", description=__doc__)
    for flag, choices in (
        ("--case", [case.name for case in CASES]),
        ("--link", [link.name for link in LINKS]),
        ("--only", [contender.name for contender in CONTENDERS]),
        ("--cache", ["fresh", "fragmented"]),
        ("--requests", [1, AT_ONCE]),
    ):
        parser.add_argument(flag, nargs="+", type=type(choices[0]), choices=choices, default=choices)
    parser.add_argument("--repeats", type=_positive(int), default=3, help="the most for each measure (default: 3)")
    parser.add_argument("--limit", type=_positive(float), default=20, help="seconds for one hand-off (default: 20)")
    parser.add_argument(
        "--pace", type=_positive(float), default=4, help=f"ms for a layer, and twice that with {AT_ONCE} (default: 4)"
    )
    parser.add_argument("--layers", type=_positive(int), help="instead of the model's, for a quick trial")
    parser.add_argument("--dense", action="store_true", help="give K and V a tensor each, as vllm-ascend 0.23 does")
    parser.add_argument("--json", action="store_true", help="print a list of cells, with every contender's runs")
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
    options, board, cells = parse(), Board(), []
    with contextlib.redirect_stdout(sys.stderr):
        start.prepare(board)
    for case in (case for case in CASES if case.name in options.case):
        cells += (own := cells_of(case, options))
        for contender in (contender for contender in CONTENDERS if contender.name in options.only):
            Entrant(contender, board, options.repeats, options.limit).measure(own)
    if os.getloadavg()[0] > os.cpu_count():
        print("The machine was busy, so the times are too long. See core_wait_ms in --json.", file=sys.stderr)
    rows = list(map(report.row, cells))
    print(json.dumps(rows, indent=1) if options.json else report.markdown(rows), flush=True)
    return int(any(OURS.name in cell.errors for cell in cells))


if __name__ == "__main__":
    os._exit(main())  # Triton would list what it leaks at exit.
