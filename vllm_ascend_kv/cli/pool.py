"""`ascend-kv pool`."""

import contextlib
import importlib.metadata
import importlib.util
import ipaddress
import os
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_ascend_kv import cpu_platform
from vllm_ascend_kv.cli.pool_contents import DEFAULT_PORT, METRICS_PORT_KEY, MOONCAKE_METRICS_PORT, clear, usage
from vllm_ascend_kv.launch.supervisor import LaunchError, Service, Supervisor
from vllm_ascend_kv.options.mooncake_json import ETCD, PoolSettings, etcd_members, split_master
from vllm_ascend_kv.options.parsing import Size

if TYPE_CHECKING:
    from vllm_ascend_kv.memory.device import Device
    from vllm_ascend_kv.store.pool.mooncake import MooncakePool

LEASE_MS = 10_000  # How long a lookup keeps an object from eviction. Before 0.3.12, Mooncake's default is half of it.
ELECTION_SECONDS = 60  # How long masters in high-availability mode may take to have a leader.
SMALLEST_SSD = 16 << 20

app = typer.Typer()
app.command()(usage)
app.command()(clear)


@app.callback(invoke_without_command=True)
def pool(
    context: typer.Context,
    size: Annotated[str, typer.Option(help="The memory to lend to the pool. On Ascend it needs --device.")] = "1GiB",
    host: Annotated[str, typer.Option(help="This host's address, as engines reach it.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The master's port.")] = DEFAULT_PORT,
    metrics_port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            help="The master's HTTP port.",
            show_default="any; on Ascend or with --etcd, 9003 if free",
        ),
    ] = None,
    join: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Lend the memory to this master, and run none.")
    ] = None,
    device: Annotated[
        int | None, typer.Option(min=0, help="On Ascend, the NPU through which to lend. Without it, none is used.")
    ] = None,
    ssd: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep what this memory evicts on disk, in this folder.")
    ] = None,
    ssd_size: Annotated[str | None, typer.Option(help="The most that --ssd may hold. It needs this.")] = None,
    etcd: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT[;...]", help="Run one of several masters, which elect a leader in this etcd."),
    ] = None,
) -> None:
    """Run a Mooncake Store that engines share: a master and, on a CPU or with --device, a memory segment."""
    if context.invoked_subcommand:
        return
    from vllm_ascend_kv.control.addresses import join_address
    from vllm_ascend_kv.store.pool.mooncake import MooncakePool

    try:
        with Supervisor() as supervisor, contextlib.ExitStack() as stack:
            if join and etcd:
                raise LaunchError(f"--etcd runs a master, and --join none. To lend only, pass --join {ETCD}HOST:PORT")
            master = ETCD + etcd.removeprefix(ETCD) if etcd else join or join_address(host, port)
            settings = _settings(master, size, ssd, ssd_size)
            _check_addresses(host, master)
            is_size_given = getattr(context.get_parameter_source("size"), "name", "") != "DEFAULT"
            must_lend = bool(join or ssd or (is_size_given and settings.global_segment_size))
            lender = _lending_device(device, must_lend)
            segment = MooncakePool(settings, host, lender) if lender else None
            # Only a segment on a CPU can tell `usage` of the port, and only for a lone master.
            can_note = lender is not None and lender.kind == "cpu" and not etcd
            if not join:
                if not metrics_port and not can_note and not _why_not_free(host, MOONCAKE_METRICS_PORT):
                    metrics_port = MOONCAKE_METRICS_PORT
                metrics_port = metrics_port or supervisor.reserve_port()
                _start_master(supervisor, host, port, metrics_port, etcd_members(master))
            if etcd:
                _await_leader(supervisor, master)
            if segment:
                _lend(segment, stack, f"cannot lend {size} to a master at {master}")
            if not join and metrics_port and metrics_port != MOONCAKE_METRICS_PORT:
                can_note = can_note and bool(settings.global_segment_size)
                if not segment or not can_note or segment.put_pinned(METRICS_PORT_KEY, bytes(metrics_port)):
                    typer.echo(f"`ascend-kv pool usage` will need --metrics-port {metrics_port}.")
            if segment:
                lent = f"{size} and {ssd_size} of disk" if ssd else size
                typer.echo(f'The pool is ready, with {lent} here. Give engines "master": "{master}"')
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


def _settings(master: str, size: str, ssd: Path | None, ssd_size: str | None) -> PoolSettings:
    memory = Size.parse(size)
    if ssd is None and ssd_size is None:
        return PoolSettings(master, global_segment_size=memory)
    if ssd is None or ssd_size is None:
        raise LaunchError("--ssd FOLDER and --ssd-size SIZE need each other")
    if not memory:
        raise LaunchError("--ssd keeps what this command's memory evicts, so --size cannot be 0")
    if (quota := Size.parse(ssd_size)) < SMALLEST_SSD:
        raise LaunchError(f"--ssd-size must be at least {SMALLEST_SSD >> 20}MiB, not {ssd_size}")
    folder = str(ssd / "ascend-kv")  # Of our own, since `_lend` empties it.
    return PoolSettings(
        master, global_segment_size=memory, enable_ssd_offload=True, ssd_offload_path=folder, ssd_offload_size=quota
    )


def _lend(segment: "MooncakePool", stack: contextlib.ExitStack, failure: str) -> None:
    """Lend until `stack` closes.

    The disk starts empty: `clear` does not erase it, so an earlier run's files would bring cleared entries back.
    """
    if segment.ssd_folder:
        segment.ssd_folder.empty()
        stack.callback(segment.ssd_folder.empty)
        failure += ". For --ssd, a master of your own needs --enable_offload=true"
    stack.callback(segment.close)  # While the master still runs, so that it forgets these keys at once.
    if not segment.connect():
        raise LaunchError(failure)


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
            "on Ascend, memory is lent through an NPU: pass --device N. Or run only a master, without --size, "
            "--ssd and --join, and let the workers lend with the option 'segment_size'"
        )
    return None


def _check_addresses(host: str, master: str) -> None:
    def resolved(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        try:
            return ipaddress.ip_address(socket.getaddrinfo(name, None)[0][4][0])
        except OSError as error:
            raise LaunchError(f"cannot resolve {name!r}: {error}") from None

    ours, theirs = resolved(host), resolved(split_master((etcd_members(master) or [master])[0])[0])
    if ours.is_unspecified or (ours.is_loopback and not theirs.is_loopback):
        raise LaunchError(f"other hosts cannot reach {host}: pass this host's own address as --host")


def _why_not_free(host: str, port: int) -> str:
    """Why nothing can listen on this port; empty if it is free."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return os.strerror(error.errno or 0)
    return ""


def _start_master(supervisor: Supervisor, host: str, port: int, metrics_port: int, etcd: list[str]) -> None:
    from vllm_ascend_kv.store.pool.master import cluster_id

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
        "enable_offload": "true",  # It has no effect until a lender brings a disk.
    }
    if etcd:
        flags |= {"enable_ha": "true", "etcd_endpoints": ";".join(etcd), "cluster_id": cluster_id()}
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    # A standby listens only on its HTTP port.
    supervisor.start(Service("mooncake_master", command, metrics_port if etcd else port, host, health_route=None))
    supervisor.wait_until_ready()


def _await_leader(supervisor: Supervisor, master: str) -> None:
    from vllm_ascend_kv.store.pool.master import live_master

    deadline = time.monotonic() + ELECTION_SECONDS
    while True:
        try:
            live_master(master)
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise LaunchError(f"no master leads at {master}: {error}") from None
        supervisor.raise_if_any_exited()
        time.sleep(0.2)
