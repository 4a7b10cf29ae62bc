"""`ascend-kv pool usage` and `ascend-kv pool clear`."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_ascend_kv.options.mooncake_json import PoolSettings

if TYPE_CHECKING:
    from vllm_ascend_kv.store.pool.inventory import Space

DEFAULT_PORT = 50051
DEFAULT_MASTER = f"127.0.0.1:{DEFAULT_PORT}"
MOONCAKE_METRICS_PORT = 9003
# `pool` tells these commands the master's metrics port through the size of an object under this key. Unlike an object's
# content, its size can be read without a transport.
METRICS_PORT_KEY = "ascend-kv/metrics-port"
_DISK_WARNING = (
    "Mooncake keeps the copies on disk, and lists them again when a master or a lender restarts. To be rid of them, "
    "restart each `ascend-kv pool --ssd`; stop each engine that offloads, and empty its 'ssd_offload_path'."
)

Master = Annotated[str, typer.Option(metavar="HOST:PORT", help="The pool's master, or etcd://HOST:PORT.")]
MetricsPort = Annotated[
    int | None,
    typer.Option(min=1, max=65535, help="The master's HTTP port.", show_default="the one of `ascend-kv pool`, or 9003"),
]


class _Pool:
    """A command's connection to the master. `url` is its HTTP port, which alone lists keys."""

    def __init__(self, master: str, metrics_port: int | None) -> None:
        from vllm_ascend_kv.store.pool.master import live_master
        from vllm_ascend_kv.store.pool.mooncake import MooncakePool

        try:
            self.leader = live_master(master)
            connection = MooncakePool(PoolSettings(self.leader), "127.0.0.1")
            if not connection.connect():
                raise OSError("Mooncake's client did not start")
        except OSError as error:
            raise SystemExit(f"Error: no master answers at {master}: {error}") from None
        except (RuntimeError, ValueError) as error:
            raise SystemExit(f"Error: {error}") from None
        self._client = connection.client
        if not metrics_port and self._client.is_exist(METRICS_PORT_KEY) == 1:
            metrics_port = self._client.get_size(METRICS_PORT_KEY)
        self.url = f"http://{self.leader.rpartition(':')[0]}:{metrics_port or MOONCAKE_METRICS_PORT}"

    def unreadable(self, error: OSError) -> str:
        return f"cannot read {self.url}: {error}. Pass the master's --metrics-port."

    def remove(self, prefix: str) -> int:
        pattern = "^" + prefix.replace(".", r"\.") + ".*"  # Percent-encoding leaves no other special character.
        if (removed := self._client.remove_by_regex(pattern, True)) < 0:
            raise SystemExit(f"Error: the master refused (status {removed})")
        return int(removed)


def usage(
    master: Master = DEFAULT_MASTER,
    metrics_port: MetricsPort = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how full each segment and the disks are, and each model's served names and objects."""
    from vllm_ascend_kv.store.pool.inventory import read_models, read_space

    pool = _Pool(master, metrics_port)
    try:
        (segments, disk), models = read_space(pool.url), read_models(pool.url)
    except OSError as error:
        raise SystemExit(f"Error: {pool.unreadable(error)}") from None
    if as_json:
        listed = [{"address": address, **dataclasses.asdict(space)} for address, space in segments.items()]
        report = {"master": pool.leader, "segments": listed, "disk": disk, "models": models}
        typer.echo(json.dumps(report, indent=2, default=dataclasses.asdict))
        return
    for address, space in segments.items():
        typer.echo(f"segment {_printable(address)}: {_fullness(space)}")
    if not segments:
        typer.echo("No memory is lent to the pool.")
    if disk:
        typer.echo(f"disk: {_fullness(disk)}")
    for model in models:
        served = f", served as {', '.join(map(_printable, model.names))}" if model.names else ""
        typer.echo(f"model {_printable(model.id)}: {model.objects} objects{served}")


def clear(
    model: Annotated[
        str | None, typer.Argument(help="A served name or an id as `usage` shows them, or a checkpoint's folder.")
    ] = None,
    master: Master = DEFAULT_MASTER,
    metrics_port: MetricsPort = None,
    everything: Annotated[bool, typer.Option("--all", help="Every model. Other programs' keys stay.")] = False,
) -> None:
    """Remove one model's entries, or all. Engines keep what they have in host memory."""
    from vllm_ascend_kv.store.pool.inventory import read_space

    if everything == (model is not None):
        raise SystemExit("Error: name a model or pass --all, but not both")
    pool = _Pool(master, metrics_port)
    if model is None:
        if not _remove(pool, None):
            typer.echo("The pool has no entries to remove.")
    # An id comes first, as it needs no HTTP port.
    elif not _remove(pool, model) and not sum(_remove(pool, each) for each in _ids_for(model, pool)):
        typer.echo(f"Nothing in the pool matches {model!r}. `ascend-kv pool usage` lists its models.")
    with contextlib.suppress(OSError):
        if read_space(pool.url)[1]:
            typer.echo(_DISK_WARNING, err=True)


def _remove(pool: _Pool, weights_id: str | None) -> int:
    """Remove the objects and names of one model, or of all, and say so if there were any."""
    from vllm_ascend_kv.store.pool.objects import KEY_PREFIX, model_prefix
    from vllm_ascend_kv.store.pool.served_names import NOTE_PREFIX

    prefix = KEY_PREFIX if weights_id is None else model_prefix(weights_id)
    pool.remove(NOTE_PREFIX + prefix.removeprefix(KEY_PREFIX))
    if count := pool.remove(prefix):
        whose = "all models" if weights_id is None else f"model {_printable(weights_id)}"
        typer.echo(f"Removed {count} objects of {whose}.")
    return count


def _ids_for(model: str, pool: _Pool) -> list[str]:
    """The weights that have been served under this name, and those in this folder. vLLM's default name is both."""
    from vllm_ascend_kv.identity.weights import weights_identity
    from vllm_ascend_kv.store.pool.inventory import read_models

    ids, problem = [], ""
    try:
        ids += [each.id for each in read_models(pool.url) if model in each.names]
    except OSError as error:
        problem = f"no model has the id {model!r}, and its served names are unknown: {pool.unreadable(error)}"
    if os.path.exists(model):
        try:
            ids.append(weights_identity(Path(model)))
        except (OSError, ValueError) as error:
            problem = f"cannot identify the weights in {model}: {error}"
    if problem and not ids:
        raise SystemExit(f"Error: {problem}")
    return ids


def _fullness(space: "Space") -> str:
    capacity = f" of {space.capacity_bytes / 2**20:.1f}" if space.capacity_bytes else ""
    return f"{space.used_bytes / 2**20:.1f}{capacity} MiB used"


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
