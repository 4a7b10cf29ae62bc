"""`ascend-kv status`."""

import contextlib
import queue
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from vllm_ascend_kv.handoff.messages import Status


def status(
    addresses: Annotated[
        list[str] | None,
        typer.Argument(help="IP:PORT from an engine's 'KV hand-off is listening' log line. Default: all on this host."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each engine's peers, and who holds which blocks for how long."""
    from vllm_ascend_kv.control.directory import local_engines

    if not (addresses := addresses or local_engines()):
        raise SystemExit("No engine with a hand-off connector runs here. Give the IP:PORT of one elsewhere.")
    answers = {}
    for address in dict.fromkeys(addresses):
        try:
            answers[address] = ask_status(address)
        except (OSError, ValueError) as error:
            typer.echo(f"Error: {error}", err=True)
    if as_json:
        typer.echo(msgspec.json.encode({address: msgspec.structs.asdict(each) for address, each in answers.items()}))
    else:
        for address, answer in answers.items():
            _show(address, answer)
    raise typer.Exit(0 if len(answers) == len(set(addresses)) else 1)


def _show(address: str, answer: "Status") -> None:
    console = Console(markup=False, highlight=False)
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


def ask_status(address: str, seconds: float = 3.0) -> "Status":
    from vllm_ascend_kv.control.addresses import local_address_towards, split_address
    from vllm_ascend_kv.control.channel import Channel, Peer
    from vllm_ascend_kv.control.trust import Trust
    from vllm_ascend_kv.handoff.messages import AskStatus, HandoffMessage, Status

    own_host = local_address_towards(*split_address(address))
    answers: queue.Queue[Status] = queue.Queue()
    with contextlib.closing(Channel(HandoffMessage, own_host, None, Trust.from_environment())) as channel:
        channel.start(lambda _, message: answers.put(message) if isinstance(message, Status) else None)
        channel.send(Peer(address), AskStatus())
        try:
            return answers.get(timeout=seconds)
        except queue.Empty:
            raise TimeoutError(f"{address} did not answer; is ASCEND_KV_SECRET the same as the engine's?") from None
