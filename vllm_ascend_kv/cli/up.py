"""`ascend-kv up`."""

import contextlib
import math
import os
import shlex
import signal
from typing import Annotated

import typer

DEFAULT_POOL_SIZE = "4GiB"
PASS_UNKNOWN_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def up(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A model's name or folder, as for `vllm serve`.")],
    prefill: Annotated[int, typer.Option(min=1, help="The number of prefill engines.")] = 1,
    decode: Annotated[int, typer.Option(min=1, help="The number of decode engines.")] = 1,
    host: Annotated[str, typer.Option(help="The address that clients connect to.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port that clients connect to.")] = 8000,
    pool: Annotated[bool, typer.Option("--pool", help="Also share prefixes through a Mooncake pool.")] = False,
    pool_size: Annotated[str, typer.Option(help="The pool's memory.", show_default=DEFAULT_POOL_SIZE)] = "",
    store_options: Annotated[str, typer.Option(metavar="JSON", help="The store connector's options.")] = "{}",
    prefill_flags: Annotated[str, typer.Option(help="`vllm serve` flags for the prefill engines only.")] = "",
    decode_flags: Annotated[str, typer.Option(help="`vllm serve` flags for the decode engines only.")] = "",
    drain_seconds: Annotated[
        float, typer.Option(min=0, help="How long open requests may run when the proxy or an engine is stopped.")
    ] = 30,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the commands.")] = False,
) -> None:
    """Start and supervise engines and a proxy on this host. Any other flag goes to every `vllm serve`.

    SIGUSR1 restarts the engines one at a time.
    """
    import msgspec

    from vllm_ascend_kv.control.directory import LocalDeployment, listed_deployment
    from vllm_ascend_kv.control.trust import ADMIN_TOKEN_VARIABLE, SECRET_VARIABLE
    from vllm_ascend_kv.launch.admin import ProxyAdmin
    from vllm_ascend_kv.launch.deployment import Deployment, available_npus, shared_secret
    from vllm_ascend_kv.launch.rolling import RollingRestart
    from vllm_ascend_kv.launch.supervisor import LaunchError, Supervisor

    if model.startswith("-"):
        raise typer.BadParameter(f"the model must come before {model}")
    try:
        p_flags = [*context.args, *shlex.split(prefill_flags)]
        d_flags = [*context.args, *shlex.split(decode_flags)]
    except ValueError as error:
        raise typer.BadParameter(f"--prefill-flags or --decode-flags: {error}") from None
    try:
        store = msgspec.json.decode(store_options, type=dict)
    except ValueError as error:
        raise typer.BadParameter(f"--store-options must be a JSON object: {error}") from None
    if not pool and (store or pool_size):
        raise typer.BadParameter("--pool-size and --store-options need --pool")
    if not math.isfinite(drain_seconds):
        raise typer.BadParameter("--drain-seconds must be finite")

    env = shared_secret()
    supervisor = Supervisor(lambda service, line: typer.echo(f"[{service.name}] {line}"), env)
    try:
        with contextlib.suppress(KeyboardInterrupt), supervisor:
            admin = ProxyAdmin(supervisor.reserve_port(), env[ADMIN_TOKEN_VARIABLE])
            rolling = RollingRestart(supervisor, admin, _say)
            supervisor.on_signal(signal.SIGUSR1, lambda *_: rolling.request())
            npus = available_npus()
            if not npus:
                _say("Using the CPU platform, which is for trying and testing.")
            size = (pool_size or DEFAULT_POOL_SIZE) if pool else None
            admin_port = None if dry_run else admin.port  # Commands that are run by hand have no admin token.
            deployment = Deployment(
                model, [p_flags] * prefill, [d_flags] * decode, port, host, size, npus, store, drain_seconds, admin_port
            )
            services = deployment.services(supervisor.reserve_port)
            for service in services:
                typer.echo(service.shell_line())
            if dry_run:
                return
            url = services[-1].url
            hidden_secret = "" if os.environ.get(SECRET_VARIABLE) else env[SECRET_VARIABLE]
            with listed_deployment(LocalDeployment(url, hidden_secret)):
                for service in services:
                    supervisor.start(service)
                supervisor.wait_until_ready()
                _say(f"Ready: the OpenAI API is at {url}/v1. Ctrl-C stops everything.")
                if min(prefill, decode) > 1:
                    _say(f"`kill -USR1 {os.getpid()}` restarts the engines one at a time.")
                supervisor.restart_forever(_say, rolling.step)
    except LaunchError as error:
        _say(str(error))
        raise typer.Exit(1) from None


def _say(message: str) -> None:
    typer.secho(message, bold=True, err=True)
