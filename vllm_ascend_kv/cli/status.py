"""`ascend-kv status`."""

import asyncio
import contextlib
import queue
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console

if TYPE_CHECKING:
    from vllm_ascend_kv.handoff.messages import Status


def status(
    addresses: Annotated[
        list[str] | None,
        typer.Argument(
            help="The proxy's or an engine's URL; or, for an engine's transfers, the IP:PORT from its "
            "'KV hand-off is listening' log line. Default: all on this host."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the fleet and its store, and who holds which blocks for how long."""
    from vllm_ascend_kv.control.directory import local_deployments, local_engines
    from vllm_ascend_kv.status.display import show_fleet, show_transfers
    from vllm_ascend_kv.status.fleet import Fleet, StatusError, read_fleet

    if not addresses:
        # Scripts rely on every value of this JSON being an engine's transfers.
        proxies = [] if as_json else [deployment.url for deployment in local_deployments().values()]
        if not (addresses := [*proxies, *local_engines()]):
            raise SystemExit("No engine with a hand-off connector runs here. Give the URL of a proxy or an engine.")
    answers: dict[str, Fleet | Status] = {}
    for address in dict.fromkeys(addresses):
        try:
            answers[address] = asyncio.run(read_fleet(address)) if "://" in address else ask_status(address)
        except (OSError, StatusError, ValueError) as error:
            typer.echo(f"Error: {error}", err=True)
    if as_json:
        typer.echo(msgspec.json.encode({address: msgspec.structs.asdict(each) for address, each in answers.items()}))
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        for address, answer in answers.items():
            if isinstance(answer, Fleet):
                show_fleet(console, address, answer)
            else:
                show_transfers(console, address, answer)
    raise typer.Exit(0 if len(answers) == len(set(addresses)) else 1)


def ask_status(address: str, seconds: float = 3.0) -> "Status":
    from vllm_ascend_kv.control.addresses import local_address_towards, split_address
    from vllm_ascend_kv.control.channel import Channel, Peer
    from vllm_ascend_kv.control.directory import hidden_secret
    from vllm_ascend_kv.control.trust import Trust
    from vllm_ascend_kv.handoff.messages import AskStatus, HandoffMessage, Status

    own_host = local_address_towards(*split_address(address))
    trust = Trust(secret) if (secret := hidden_secret(address)) else Trust.from_environment()
    answers: queue.Queue[Status] = queue.Queue()
    with contextlib.closing(Channel(HandoffMessage, own_host, None, trust)) as channel:
        channel.start(lambda _, message: answers.put(message) if isinstance(message, Status) else None)
        channel.send(Peer(address), AskStatus())
        try:
            return answers.get(timeout=seconds)
        except queue.Empty:
            hints = f"is ASCEND_KV_SECRET the same as the engine's? For an HTTP port, give http://{address}"
            raise TimeoutError(f"{address} did not answer; {hints}") from None
