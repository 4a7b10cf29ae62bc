"""`ascend-kv proxy`."""

import logging
import os
from typing import Annotated

import typer

_MORE = "Repeat it for more. With dns+ ahead of it, every address of its host."


def proxy(
    prefill: Annotated[list[str] | None, typer.Option(metavar="URL", help=f"A prefill engine. {_MORE}")] = None,
    decode: Annotated[list[str] | None, typer.Option(metavar="URL", help=f"A decode engine. {_MORE}")] = None,
    host: Annotated[str, typer.Option(help="The address that clients connect to.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port that clients connect to.")] = 8000,
    callback_host: Annotated[
        str | None,
        typer.Option(help="How engines reach this proxy.", show_default="this end of the route to each engine"),
    ] = None,
    callback_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port that engines call back.", show_default="a free one")
    ] = 0,
    max_body_mib: Annotated[int, typer.Option(min=1, help="A larger request gets HTTP 413.")] = 64,
    drain_seconds: Annotated[float, typer.Option(min=0, help="How long open requests may run at shutdown.")] = 30,
    admin_host: Annotated[str, typer.Option(help="The address of the admin port.")] = "127.0.0.1",
    admin_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The port at which engines are added and removed.", show_default="none"),
    ] = None,
    max_open_requests: Annotated[
        int | None, typer.Option(min=1, help="A further request gets HTTP 429.", show_default="no limit")
    ] = None,
    access_log: Annotated[bool, typer.Option(help="Log a line for each request.")] = True,
    decode_affinity: Annotated[
        bool, typer.Option(help="Send a conversation back to the decode engine that has its prefix.")
    ] = True,
    local_prefill_tokens: Annotated[
        int, typer.Option(min=0, help="A decode engine alone serves a prompt with about this many new tokens or fewer.")
    ] = 0,
) -> None:
    """Serve the OpenAI and Anthropic APIs in front of prefill and decode engines."""
    import uvloop

    from vllm_ascend_kv.control.trust import ADMIN_TOKEN_VARIABLE
    from vllm_ascend_kv.proxy.discovery import parse_engine_source
    from vllm_ascend_kv.proxy.server import ProxySettings, serve

    if admin_port is None and not (prefill and decode):
        raise typer.BadParameter("Give --prefill and --decode, or --admin-port to add engines later.")
    if admin_port and admin_port == port:
        raise typer.BadParameter("--admin-port must differ from --port, which clients can reach.")
    try:
        prefill_urls = [parse_engine_source(url) for url in prefill or ()]
        decode_urls = [parse_engine_source(url) for url in decode or ()]
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S")
    settings = ProxySettings(
        prefill=prefill_urls,
        decode=decode_urls,
        host=host,
        port=port,
        callback_host=callback_host,
        callback_port=callback_port,
        max_body_mib=max_body_mib,
        drain_seconds=drain_seconds,
        admin_host=admin_host,
        admin_port=admin_port,
        admin_token=os.environ.get(ADMIN_TOKEN_VARIABLE),
        max_open_requests=max_open_requests,
        access_log=access_log,
        decode_affinity=decode_affinity,
        local_prefill_tokens=local_prefill_tokens,
    )
    try:
        uvloop.run(serve(settings))
    except (OSError, ValueError) as error:
        typer.echo(f"The proxy cannot start: {error}", err=True)
        raise typer.Exit(1) from None
