"""`ascend-kv proxy`."""

import logging
from typing import Annotated

import typer


def proxy(
    prefill: Annotated[list[str], typer.Option(metavar="URL", help="A prefill engine. Repeat it for more.")],
    decode: Annotated[list[str], typer.Option(metavar="URL", help="A decode engine. Repeat it for more.")],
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
) -> None:
    """Serve the OpenAI API in front of prefill and decode engines."""
    import uvloop

    from vllm_ascend_kv.proxy.engines import parse_engine_url
    from vllm_ascend_kv.proxy.server import ProxySettings, serve

    try:
        prefill_urls = [parse_engine_url(url) for url in prefill]
        decode_urls = [parse_engine_url(url) for url in decode]
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S")
    settings = ProxySettings(
        prefill_urls, decode_urls, host, port, callback_host, callback_port, max_body_mib, drain_seconds
    )
    try:
        uvloop.run(serve(settings))
    except (OSError, ValueError) as error:
        typer.echo(f"The proxy cannot start: {error}", err=True)
        raise typer.Exit(1) from None
