"""`ascend-kv doctor`."""

import itertools
from typing import Annotated

import typer


def doctor(
    kv_transfer_config: Annotated[str | None, typer.Option(metavar="JSON", help="As given to vllm serve.")] = None,
    additional_config: Annotated[str | None, typer.Option(metavar="JSON", help="As given to vllm serve.")] = None,
    listen: Annotated[bool, typer.Option("--listen", help="Serve a test pattern to one doctor with --peer.")] = False,
    peer: Annotated[
        str | None, typer.Option(metavar="IP:PORT", help="Read that doctor's pattern through every transport.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(metavar="IP", help="This host's address.", show_default="loopback, or the route to --peer"),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port of --listen.", show_default="a free one")] = 0,
    device: Annotated[int, typer.Option(min=0, help="The NPU to test.")] = 0,
    timeout: Annotated[float, typer.Option(min=0.001, max=86400, help="Seconds that one check may take.")] = 180,
    as_json: Annotated[bool, typer.Option("--json", help="Print a report to attach to a bug.")] = False,
) -> None:
    """Check this host, a configuration and the path to a peer. Exits with 1 if there is a problem."""
    import msgspec
    from rich.console import Console

    from vllm_ascend_kv.control.addresses import local_address_towards, split_address
    from vllm_ascend_kv.doctor import report
    from vllm_ascend_kv.doctor.configuration import Configuration
    from vllm_ascend_kv.doctor.installation import installed_versions, release
    from vllm_ascend_kv.doctor.pairing import PeerCheck
    from vllm_ascend_kv.options.connectors import HandoffOptions
    from vllm_ascend_kv.transport.hixl import Releases

    if listen and peer:
        raise typer.BadParameter("give --listen on one host and --peer on the other")
    versions = installed_versions()
    vllm, mooncake = release(versions.get("vllm", "")), Releases.installed().mooncake
    config = Configuration(kv_transfer_config, "vllm-ascend" in versions, vllm, mooncake)
    try:
        route = local_address_towards(*split_address(peer)) if peer else "127.0.0.1"
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--peer") from None
    checks = [report.examine(versions, config, additional_config, device, timeout)]
    if listen or peer:
        try:
            address = HandoffOptions(host=host or config.handoff.host).address(route)
        except ValueError:
            raise typer.BadParameter(
                "give an address of this host that the peer can reach", param_hint="--host"
            ) from None
        peer_check = PeerCheck(config.handoff, address, device, timeout)
        checks.append(peer_check.read_from(peer) if peer else peer_check.listen(port, _say_how_to_connect))

    console = Console(stderr=as_json)
    findings = []
    for finding in itertools.chain(*checks):
        report.show(console, finding)
        findings.append(finding)
    if as_json:
        document = {"versions": versions, "environment": report.environment(), "findings": findings}
        typer.echo(msgspec.json.format(msgspec.json.encode(document)))
    raise typer.Exit(int(any(finding.status == "problem" for finding in findings)))


def _say_how_to_connect(address: str) -> None:
    typer.echo(f"Listening. On the other host run: ascend-kv doctor --peer {address}", err=True)
