"""What the commands for hand-offs and for hits share."""

import argparse
import contextlib
import json
import os
import sys

from benchmarks.ascend.board import Board
from benchmarks.ascend.engines import start


def positive(kind):
    def number(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError("must be more than 0")
        return value

    return number


def add_flags(parser, cases, links, contenders):
    for flag, choices in (("--case", cases), ("--link", links), ("--only", contenders)):
        names = [each.name for each in choices]
        parser.add_argument(flag, nargs="+", choices=names, default=names)
    parser.add_argument("--layers", type=positive(int), help="instead of the model's, for a quick trial")
    parser.add_argument("--dense", action="store_true", help="give K and V a tensor each, as vllm-ascend 0.23 does")
    parser.add_argument("--json", action="store_true", help="print a list of cells, with every contender's runs")


def prepared_board():
    board = Board()
    with contextlib.redirect_stdout(sys.stderr):
        start.prepare(board)
    return board


def finish(rows, options, markdown, ours):
    """Print the rows, and return the exit status."""
    if os.getloadavg()[0] > os.cpu_count():
        print("The machine was busy, so the times are too long. See core_wait_ms in --json.", file=sys.stderr)
    print(json.dumps(rows, indent=1) if options.json else markdown(rows), flush=True)
    return int(any(ours in row["errors"] for row in rows))
