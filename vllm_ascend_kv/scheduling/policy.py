"""Which admitted requests run in a step, and whether another may join them. No vLLM, no clock, no I/O.

The life cycle of a request, where a turn is `Caps.turn_steps` steps:

1. Waiting. It starts in a step that has room for it, unless a request of its priority or a higher one is paused.
   Otherwise later arrivals may overtake it. `OVERDUE_TURNS` turns after the first did, it is overdue, and those behind
   it wait until it has started.
2. Running. Admitted requests stand in a line. Each step takes them by priority, then by their place, if they fit.
3. Paused, in a step that it does not fit. After every turn the paused requests move to the front, so each reaches the
   head of the line, where it runs whatever its size. After `OVERDUE_TURNS` turns it outranks every priority for a turn.
4. Finished or preempted. It is missing from the next call of `plan`, and loses its place.
"""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_ascend_kv.options.pausing import Caps

OVERDUE_TURNS = 16  # How many turns a request may be paused or overtaken before it goes first.


class Demand(NamedTuple):
    """What a request asks of a step."""

    context: int  # The tokens that it attends over.
    priority: float = 0  # Lower goes first, as in vLLM.


@dataclass
class StepBudget:
    """How much of the caps one step has used so far, and which requests it leaves out."""

    caps: Caps
    requests: int = 0
    context: int = 0
    paused: set[str] = field(default_factory=set)
    first_paused_priority: float = math.inf

    @property
    def is_full(self) -> bool:
        return self.requests >= self.caps.requests

    def fits(self, demand: Demand) -> bool:
        return not self.requests or (not self.is_full and self.context + demand.context <= self.caps.context)

    def admits(self, demand: Demand) -> bool:
        """Whether a waiting request may start. Paused requests of its priority come first."""
        return demand.priority < self.first_paused_priority and self.fits(demand)

    def add(self, demand: Demand) -> None:
        self.requests += 1
        self.context += demand.context


class PausingPolicy:
    """Keeps the line of admitted requests from step to step, and decides which of them are paused."""

    def __init__(self, caps: Caps) -> None:
        self.caps = caps
        self._steps = 0
        self._line: list[str] = []
        self._paused_at: dict[str, int] = {}
        self._overdue: set[str] = set()
        self._next_reservation = 0
        self._overtaken_at: dict[str, int] = {}

    def plan(self, admitted: Mapping[str, Demand], waiting: Demand | None = None) -> StepBudget:
        """Choose the requests to pause. Room is left for the next `waiting` request if it outranks some of them."""
        self._steps += 1
        self._line = [name for name in dict.fromkeys([*self._line, *admitted]) if name in admitted]
        if self._steps % self.caps.turn_steps == 0:
            self._start_turn()
        demands = {
            name: admitted[name]._replace(priority=-math.inf) if name in self._overdue else admitted[name]
            for name in self._line
        }
        if self._steps < self._next_reservation:
            waiting = None

        step, reserved = StepBudget(self.caps), None
        for name, demand in sorted(demands.items(), key=lambda item: item[1].priority):
            if waiting and waiting.priority < demand.priority and not reserved and step.admits(waiting):
                step.add(reserved := waiting)
            if step.fits(demand):
                step.add(demand)
            else:
                step.paused.add(name)
                step.first_paused_priority = min(step.first_paused_priority, demand.priority)
        if reserved:
            step.requests -= 1
            step.context -= reserved.context
            # vLLM may lack the blocks to start the waiting request, and only the requests that it displaced can free
            # some. So reserve no room for a turn, unless `note_admission` reports a start.
            self._next_reservation = self._steps + self.caps.turn_steps + 1
        self._paused_at = {name: self._paused_at.get(name, self._steps) for name in step.paused}
        return step

    def note_admission(self, overtaken: Iterable[str], waiting: Container[str]) -> None:
        """A waiting request has started, ahead of the earlier arrivals `overtaken`. `plan` may reserve room again."""
        self._next_reservation = 0
        since = {**dict.fromkeys(overtaken, self._steps), **self._overtaken_at}
        self._overtaken_at = {name: step for name, step in since.items() if name in waiting}

    def is_overdue(self, name: str) -> bool:
        """Whether this waiting request was first overtaken at least `OVERDUE_TURNS` turns ago."""
        return self._steps - self._overtaken_at.get(name, self._steps) >= OVERDUE_TURNS * self.caps.turn_steps

    def note_not_ready(self, name: str) -> None:
        """Forget that this request was overtaken: it waits for more than room, so it could not have started."""
        self._overtaken_at.pop(name, None)

    def _start_turn(self) -> None:
        self._line.sort(key=lambda name: name not in self._paused_at)
        longest = OVERDUE_TURNS * self.caps.turn_steps
        self._overdue = {name for name, since in self._paused_at.items() if self._steps - since >= longest}
