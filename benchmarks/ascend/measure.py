"""Takes each contender through the cells of a case."""

import contextlib
import dataclasses
import math
import statistics
import sys
import time
from dataclasses import dataclass, field

from benchmarks.ascend.cases import AT_ONCE, Case, Load
from benchmarks.ascend.contenders import OURS
from benchmarks.ascend.costs import Link
from benchmarks.ascend.deployment import Deployment, Run
from benchmarks.ascend.engines.process import Failed, TooSlow

# Bytes move and are compared in this one. It also makes the links, so that the later ones find them warm.
CHECK = Load(requests=2, fragmented=True, tokens=300, moves_bytes=True)
CHECK_SECONDS = 120
ENOUGH_SECONDS = 0.3  # A measure is not repeated once it has taken this long for each repeat asked for.
FAR_BEHIND = 2.0  # Nor is that of a peer which takes so many times as long as another.
NO_GAIN = 0.98  # A peer is left out where its time on the link is at least this share of another's whole time.


@dataclass
class Cell:
    """For each contender: its run with all layers ready at once, and with paced layers. Or why it has none."""

    case: Case
    link: Link
    load: Load  # The paced one.
    whole: dict[str, Run] = field(default_factory=dict)
    paced: dict[str, Run] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def median(runs):
    return Run(*map(statistics.median, zip(*map(dataclasses.astuple, runs), strict=True)))


def cause_of(error):
    """A traceback's last line, without the advice that Pydantic adds."""
    lines = [line for line in str(error).strip().splitlines() if "For further information" not in line]
    return lines[-1].partition(" [type=")[0].strip()


class Entrant:
    """One contender's engines for one case. They are started again only after a failure, or for our other link."""

    def __init__(self, contender, board, repeats, limit):
        self._contender, self._board, self._repeats, self._limit = contender, board, repeats, limit
        self._deployment = self._link = None
        self._alone = {}  # Its run for one request, by link and cache.

    def measure(self, cells):
        name, broken, too_slow = self._contender.name, None, set()
        with contextlib.closing(self):
            for cell in cells:
                if broken or (cell.link, cell.load.fragmented) in too_slow:
                    cell.errors[name] = broken or self._over_limit
                    continue
                try:
                    self._start(cell)
                    self._measure(cell)
                    if cell.load.requests == 1 and cell.whole[name].ms * AT_ONCE > 1000 * self._limit:
                        too_slow.add((cell.link, cell.load.fragmented))
                except Failed as error:
                    self.close()
                    print(f"{name} on {cell.case.name}: {error}", file=sys.stderr)
                    if isinstance(error, TooSlow):
                        cell.errors[name] = self._over_limit
                        too_slow.add((cell.link, cell.load.fragmented))
                    else:
                        cell.errors[name] = broken = cause_of(error)

    @property
    def _over_limit(self):
        return f"over {self._limit:g} s"

    def _start(self, cell):
        if self._contender is OURS and cell.link != self._link:  # Only ours looks at the link mode and the chip.
            self.close()
        if self._deployment is None:
            print(f"{cell.case.name}, {cell.link.name}: {self._contender.name}", file=sys.stderr)
            self._deployment, self._link = Deployment(self._contender, cell.case, cell.link, self._board), cell.link
            self._deployment.run(CHECK, cell.link, CHECK_SECONDS)
            self._deployment.run(Load(1, fragmented=True), cell.link, CHECK_SECONDS)

    def _measure(self, cell):
        name = self._contender.name
        self._repeat(cell, dataclasses.replace(cell.load, pace=0.0), cell.whole)
        if self._contender.layerwise:
            self._repeat(cell, cell.load, cell.paced)
        elif name in cell.whole:  # A pull begins after the last layer, so their pace makes no difference to it.
            cell.paced[name] = cell.whole[name]
        if cell.load.requests == 1:
            self._alone[cell.link, cell.load.fragmented] = cell.whole[name]

    def _repeat(self, cell, load, results):
        best = min((run.ms for name, run in results.items() if name != OURS.name), default=math.inf)
        if self._contender is not OURS and self._least_ms(cell, load) > NO_GAIN * best:
            return
        runs, began = [], time.monotonic()
        while len(runs) < self._repeats:
            runs.append(self._deployment.run(load, cell.link, self._limit))
            is_behind = min(run.ms for run in runs) > FAR_BEHIND * best
            if is_behind or time.monotonic() - began > ENOUGH_SECONDS * self._repeats:
                break
        results[self._contender.name] = median(runs)

    def _least_ms(self, cell, load):
        """What the link alone would take, going by this contender's runs for a single request."""
        if alone := self._alone.get((cell.link, load.fragmented)):
            return load.requests * alone.link_ms - 1000 * load.pace * (cell.case.layers - 1)
        return -math.inf

    def close(self):
        if self._deployment:
            self._deployment.close()
        self._deployment = None
