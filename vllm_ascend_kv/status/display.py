"""Prints a fleet, and an engine's transfers."""

import re
from collections.abc import Iterator, Sequence

import msgspec
from rich.console import Console
from rich.table import Column, Table

from vllm_ascend_kv.handoff.messages import Status
from vllm_ascend_kv.status.fleet import Engine, Fleet

_DIGEST = re.compile(r"^([0-9a-f]{8})[0-9a-f]{24}$")  # Its start tells weights apart. A `weights_id` is shown whole.


def show_fleet(console: Console, url: str, fleet: Fleet) -> None:
    console.print(f"{url}  open requests: {fleet.open_requests}", style="bold")
    headers = "Engine", "Role", "State", "Open", "Weights", "Tokens from P", "Held blocks"
    _print_table(console, headers, [_engine_row(engine) for engine in fleet.instances])
    for engine in fleet.instances:
        for note in _notes(engine):
            console.print(_printable(f"{_name(engine)}: {note}"), soft_wrap=True)
    if rows := [row for engine in fleet.instances for row in _store_rows(engine)]:
        _print_table(console, ("Store of", "Tier", "State", "Tokens loaded", "Saved", "Dropped"), rows)


def _name(engine: Engine) -> str:
    return engine.url.removeprefix("http://")


def _engine_row(engine: Engine) -> Sequence[object]:
    weights = _DIGEST.sub(r"\1", (engine.fingerprint or {}).get("weights", "-"))
    counts = (engine.counters.handoff_tokens, engine.counters.held_blocks) if engine.counters else ("-", "-")
    return _name(engine), engine.type, engine.state, engine.open_requests, weights, *counts


def _notes(engine: Engine) -> Iterator[str]:
    if engine.detail:
        yield engine.detail
    if engine.counters and engine.counters.failures:
        yield "failures: " + ", ".join(f"{count} {cause}" for cause, count in engine.counters.failures.items())


def _store_rows(engine: Engine) -> Iterator[Sequence[object]]:
    if not (engine.counters and (store := engine.counters.store)):
        return
    yield _name(engine), "host", f"{store.host_blocks} blocks", *msgspec.structs.astuple(store.host)
    pool = msgspec.structs.astuple(store.pool)
    if store.pool_up is not None or any(pool):
        yield _name(engine), "pool", {True: "up", False: "down", None: "-"}[store.pool_up], *pool


def _print_table(console: Console, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers))
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*(_printable(str(cell)) for cell in row))
    console.print(table)


def _printable(text: str) -> str:
    """A server's words must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def show_transfers(console: Console, address: str, answer: Status) -> None:
    console.print(f"{address}  {answer.name}", style="bold")
    for peer in answer.peers:
        console.print(f"  {peer.role} peer {peer.address}, heard {peer.silent_seconds:.1f} s ago")
    table = Table("Transfer", "Role", "State", "For", "Peers", "Blocks", "Block ids")
    for each in answer.transfers:
        columns = each.transfer, each.role, each.state, f"{each.seconds:.1f} s", " ".join(each.peers) or "none yet"
        table.add_row(*columns, str(len(each.blocks)), _ranges(each.blocks))
    console.print(table if answer.transfers else "  no transfers")


def _ranges(blocks: list[int], most: int = 8) -> str:
    """Block ids as ranges, such as "1-4, 9". Ranges beyond the first `most` become "..."."""
    runs: list[list[int]] = []
    for block in sorted(blocks):
        if runs and block == runs[-1][-1] + 1:
            runs[-1].append(block)
        else:
            runs.append([block])
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most]]
    if len(runs) > most:
        shown.append("...")
    return ", ".join(shown)
