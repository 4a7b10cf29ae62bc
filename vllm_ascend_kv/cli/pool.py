"""`ascend-kv pool`."""

import contextlib
import importlib.metadata
import importlib.util
import ipaddress
import os
import socket
import time
import urllib.request
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import unquote

import typer

from vllm_ascend_kv import cpu_platform
from vllm_ascend_kv.launch.supervisor import LaunchError, Service, Supervisor
from vllm_ascend_kv.options.mooncake_json import PoolSettings, split_master
from vllm_ascend_kv.options.parsing import Size

if TYPE_CHECKING:
    from vllm_ascend_kv.memory.device import Device
    from vllm_ascend_kv.store.pool.mooncake import MooncakePool

DEFAULT_PORT = 50051
DEFAULT_MASTER = f"127.0.0.1:{DEFAULT_PORT}"
MOONCAKE_METRICS_PORT = 9003
LEASE_MS = 10_000  # How long a lookup keeps an object from eviction. Before 0.3.12, Mooncake's default is half of it.
# `pool` tells `pool usage` the master's metrics port through the size of an object under this key. Unlike an object's
# content, its size can be read without a transport.
METRICS_PORT_KEY = "ascend-kv/metrics-port"

app = typer.Typer()
Master = Annotated[str, typer.Option(metavar="HOST:PORT", help="The pool's master.")]


@app.callback(invoke_without_command=True)
def pool(
    context: typer.Context,
    size: Annotated[str, typer.Option(help="The memory to lend to the pool. On Ascend it needs --device.")] = "1GiB",
    host: Annotated[str, typer.Option(help="This host's address, as engines reach it.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The master's port.")] = DEFAULT_PORT,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=1, max=65535, help="The master's HTTP port.", show_default="a free one; on Ascend, 9003 if free"
        ),
    ] = None,
    join: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Lend the memory to this master, and run none.")
    ] = None,
    device: Annotated[
        int | None, typer.Option(min=0, help="On Ascend, the NPU through which to lend. Without it, none is used.")
    ] = None,
) -> None:
    """Run a Mooncake Store that engines share: a master and, on a CPU or with --device, a memory segment."""
    if context.invoked_subcommand:
        return
    from vllm_ascend_kv.control.addresses import join_address
    from vllm_ascend_kv.store.pool.mooncake import MooncakePool

    try:
        with Supervisor() as supervisor, contextlib.ExitStack() as stack:
            settings = PoolSettings(join or join_address(host, port), global_segment_size=Size.parse(size))
            master = settings.master_server_address
            _check_addresses(host, master)
            is_size_given = getattr(context.get_parameter_source("size"), "name", "") != "DEFAULT"
            lender = _lending_device(device, must_lend=bool(join or (is_size_given and settings.global_segment_size)))
            segment = MooncakePool(settings, host, lender) if lender else None
            is_cpu = lender is not None and lender.kind == "cpu"
            if not join:
                # Only a segment on a CPU tells `usage` of the port, so elsewhere it is best where `usage` looks.
                if not metrics_port and not is_cpu and not _why_not_free(host, MOONCAKE_METRICS_PORT):
                    metrics_port = MOONCAKE_METRICS_PORT
                metrics_port = metrics_port or supervisor.reserve_port()
                _start_master(supervisor, host, port, metrics_port)
            if segment:
                stack.callback(segment.close)  # While the master still runs, so that it forgets these keys at once.
                if not segment.connect():
                    raise LaunchError(f"cannot lend {size} to a master at {master}")
            if not join and metrics_port and metrics_port != MOONCAKE_METRICS_PORT:
                can_note = is_cpu and settings.global_segment_size
                if not segment or not can_note or segment.put_pinned(METRICS_PORT_KEY, bytes(metrics_port)):
                    typer.echo(f"`ascend-kv pool usage` will need --metrics-port {metrics_port}.")
            if segment:
                typer.echo(f'The pool is ready, with {size} here. Give engines "master": "{master}"')
            else:
                options = f'"master": "{master}", "segment_size": "1GiB"'
                typer.echo(f"The pool is ready, with no memory here: the workers lend it. Give engines {options}")
            while True:
                supervisor.raise_if_any_exited()
                time.sleep(0.5)
    except KeyboardInterrupt:
        return
    except (LaunchError, OSError, RuntimeError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from None


def _lending_device(index: int | None, must_lend: bool) -> "Device | None":
    """The device through which to lend memory, or None to run the master alone.

    Mooncake's NPU build reads no segment over TCP, and the NPUs belong to the engines. So Ascend has no default.
    """
    from vllm_ascend_kv.memory.device import Device, npu_count, open_device
    from vllm_ascend_kv.store.pool.ascend import leave_the_engines_port

    count = npu_count()
    if index is not None:
        if index >= count:
            raise LaunchError(f"there is no NPU {index}: PyTorch sees {count}")
        leave_the_engines_port(os.environ)
        return open_device(index)
    is_ascend = count or any(importlib.metadata.distributions(name="mooncake-transfer-engine-npu"))
    if not is_ascend or os.environ.get(cpu_platform.VARIABLE):
        return Device()
    if must_lend:
        raise LaunchError(
            "on Ascend, memory is lent through an NPU: pass --device N. Or run only a master, without --size and "
            "--join, and let the workers lend with the option 'segment_size'"
        )
    return None


def _check_addresses(host: str, master: str) -> None:
    def resolved(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        try:
            return ipaddress.ip_address(socket.getaddrinfo(name, None)[0][4][0])
        except OSError as error:
            raise LaunchError(f"cannot resolve {name!r}: {error}") from None

    ours, theirs = resolved(host), resolved(split_master(master)[0])
    if ours.is_unspecified or (ours.is_loopback and not theirs.is_loopback):
        raise LaunchError(f"other hosts cannot reach {host}: pass this host's own address as --host")


def _why_not_free(host: str, port: int) -> str:
    """Why nothing can listen on this port; empty if it is free."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return os.strerror(error.errno or 0)
    return ""


def _start_master(supervisor: Supervisor, host: str, port: int, metrics_port: int) -> None:
    if reason := _why_not_free(host, port):  # The readiness check would mistake the port's owner for our master.
        raise LaunchError(f"cannot listen on port {port} of {host}: {reason}")
    package = importlib.util.find_spec("mooncake")
    bundled = Path(package.origin).with_name("mooncake_master") if package and package.origin else None
    program = str(bundled) if bundled and os.access(bundled, os.X_OK) else "mooncake_master"
    flags = {
        "rpc_address": host,
        "rpc_port": port,
        "undefok": "metrics_host",  # A master before 0.3.13 lacks that flag, and serves its metrics on all interfaces.
        "metrics_host": host,
        "metrics_port": metrics_port,
        "default_kv_lease_ttl": LEASE_MS,
    }
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    supervisor.start(Service("mooncake_master", command, port, host, health_route=None))
    supervisor.wait_until_ready()


@app.command()
def usage(
    master: Master = DEFAULT_MASTER,
    metrics_port: Annotated[
        int | None, typer.Option(help="The master's HTTP port.", show_default="the one of `ascend-kv pool`, or 9003")
    ] = None,
) -> None:
    """Show how full each segment is, and how many objects each model has."""
    from prometheus_client.parser import text_string_to_metric_families

    from vllm_ascend_kv.store.pool.objects import KEY_PREFIX

    client = _connected(master).client
    noted_port = client.get_size(METRICS_PORT_KEY) if client.is_exist(METRICS_PORT_KEY) == 1 else MOONCAKE_METRICS_PORT
    url = f"http://{master.rpartition(':')[0]}:{metrics_port or noted_port}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        metrics = opener.open(f"{url}/metrics", timeout=30).read().decode()
        keys = opener.open(f"{url}/get_all_keys", timeout=30).read().decode()
    except OSError as error:
        raise SystemExit(f"Error: cannot read {url}: {error}. Pass the master's --metrics-port.") from None
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith("segment_"))
    mebibytes = {
        (sample.name, sample.labels["segment"]): sample.value / 2**20
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
    }
    for (name, segment), capacity in mebibytes.items():
        if name == "segment_total_capacity_bytes" and capacity:
            used = mebibytes.get(("segment_allocated_bytes", segment), 0)
            typer.echo(f"segment {segment}: {used:.1f} of {capacity:.1f} MiB used")
    ours = (key.removeprefix(KEY_PREFIX) for key in keys.splitlines() if key.startswith(KEY_PREFIX))
    for model, objects in Counter(key.partition("/")[0] for key in ours).most_common():
        typer.echo(f"model {unquote(model)}: {objects} objects")


@app.command()
def clear(
    model: Annotated[str, typer.Argument(help="A checkpoint's folder, or a model's id as `usage` shows it.")],
    master: Master = DEFAULT_MASTER,
) -> None:
    """Remove one model's entries. Engines keep what they have in host memory."""
    from vllm_ascend_kv.identity.weights import weights_identity
    from vllm_ascend_kv.store.pool.objects import model_prefix

    try:
        weights_id = weights_identity(Path(model)) if model and os.path.exists(model) else model
    except (OSError, ValueError) as error:
        raise SystemExit(f"Error: cannot identify the weights in {model}: {error}") from None
    pattern = "^" + model_prefix(weights_id).replace(".", r"\.") + ".*"  # No other character in it is special.
    if (removed := _connected(master).client.remove_by_regex(pattern, True)) < 0:
        raise SystemExit(f"Error: the master refused (status {removed})")
    typer.echo(f"Removed {removed} objects of model {weights_id}.")


def _connected(master: str) -> "MooncakePool":
    from vllm_ascend_kv.store.pool.mooncake import MooncakePool

    try:
        connection = MooncakePool(PoolSettings(master), "127.0.0.1")
        if connection.connect():
            return connection
    except (RuntimeError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from None
    raise SystemExit(f"Error: no master answers at {master}")
