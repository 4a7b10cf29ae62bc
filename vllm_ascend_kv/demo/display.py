"""What the demo draws."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from vllm_ascend_kv.demo.evidence import Completion
from vllm_ascend_kv.launch.supervisor import Child

COMPUTED, RECEIVED = "blue", "green"

# What vLLM logs as it starts, and what that means.
_STAGES = {
    "non-default args": "reading the configuration",
    "Initializing a V1 LLM engine": "starting the engine",
    "Loading safetensors": "loading the weights",
    "KV cache size": "allocating the KV cache",
    "init engine": "starting the server",
}


def stage_named_in(line: str) -> str | None:
    return next((stage for mark, stage in _STAGES.items() if mark in line), None)


@contextmanager
def live(console: Console, draw: Callable[[], RenderableType]) -> Iterator[None]:
    """Redraws while the block runs. The last picture stays, and is the only one that a pipe gets."""
    with Live(get_renderable=draw, console=console, refresh_per_second=6, transient=True):
        yield
    console.print(draw())


def indented(renderable: RenderableType) -> Padding:
    return Padding(renderable, (0, 0, 0, 3), expand=False)


def start_up(children: Sequence[Child], stages: Mapping[str, str], spinner: Spinner) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for child in children:
        name, seconds = child.service.name, (child.ready_at or time.monotonic()) - child.started_at
        waiting = stages.get(name, "waiting for the engines" if name == "proxy" else "importing")
        status = Text("ready", RECEIVED) if child.ready_at else Text(waiting, "dim")
        table.add_row(Text("✓", RECEIVED) if child.ready_at else spinner, name, f"{seconds:3.0f} s", status)
    return indented(table)


def progress(computed: int, received: int, layers: int, answer: Completion) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for label, done, colour in (("P has computed", computed, COMPUTED), ("D has received", received, RECEIVED)):
        bar = ProgressBar(layers, done, width=30, complete_style=colour, finished_style=colour)
        table.add_row(label, bar, f"{done:2} of {layers} layers")
    return indented(Group(table, "", quoted(answer.text)))


def quoted(text: str) -> Text:
    return Text(text.strip(), "bold cyan")


def timeline(computed: Mapping[int, float], received: Mapping[int, float], width: int) -> RenderableType:
    """A row for each layer: when P worked on it, and when D had it."""
    layers = sorted(computed.keys() & received.keys())
    end = max([*computed.values(), *received.values()])
    columns = max(20, min(width, 110) - 28)
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="none")
    table.add_column("layer", justify="right")
    table.add_column(f"[{COMPUTED}]━ P computes it[/]   [{RECEIVED}]● D has it[/]", no_wrap=True)
    table.add_column("delay", justify="right", no_wrap=True)
    began = 0
    for layer in layers:
        done, arrived = (round(times[layer] / end * columns) for times in (computed, received))
        began = min(began, max(done - 1, 0))
        row = Text.assemble(" " * began, ("━" * (done - began), COMPUTED), ("·" * (arrived - done) + "●", RECEIVED))
        table.add_row(str(layer), row, f"{1000 * (received[layer] - computed[layer]):.0f} ms")
        began = done
    table.add_row("", Text("0 s".ljust(columns - 6) + f"{end:5.1f} s", "dim"), "")
    return indented(table)


def verdict(passed: bool, text: str) -> RenderableType:
    table = Table.grid(padding=(0, 1))
    table.add_row(Text("✓", RECEIVED) if passed else Text("✗", "bold red"), text)
    return indented(table)
