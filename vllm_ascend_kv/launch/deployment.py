"""Works out the commands of a deployment: its engines and their devices, a pool, and the proxy."""

import argparse
import importlib.util
import json
import math
import os
import re
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_ascend_kv import cpu_platform
from vllm_ascend_kv.control.trust import ADMIN_TOKEN_VARIABLE, SECRET_VARIABLE
from vllm_ascend_kv.launch.supervisor import LaunchError, Service

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
EXIT_SECONDS = 10  # For a process to exit, once it has drained.

# -P keeps a folder called vllm in the working directory, as vllm-ascend's images have, from hiding the package.
_VLLM = (sys.executable, "-P", "-m", "vllm.entrypoints.cli.main")
_ASCEND_KV = (sys.executable, "-P", "-m", "vllm_ascend_kv.cli")
_FLAG_NAME = re.compile(r"^--[\w-]+")
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_STORE_ROLES = {"prefill": "kv_both", "decode": "kv_consumer"}
_PARALLEL_FLAGS = {"tensor": "-tp", "pipeline": "-pp", "data": "-dp", "prefill-context": "-pcp"}


class _EnginePlan(NamedTuple):
    """One engine to start, with what the launcher has read from its flags."""

    name: str
    role: str
    devices: int
    kv_config: dict[str, Any]  # Its --kv-transfer-config, as the user gave it.
    other_flags: list[str]


@dataclass(frozen=True)
class Deployment:
    """The engines, the proxy and the optional pool to run on this host."""

    model: str
    prefill_flags: Sequence[Sequence[str]]  # The `vllm serve` flags of each engine.
    decode_flags: Sequence[Sequence[str]]
    port: int
    host: str = "127.0.0.1"
    pool_size: str | None = None
    npus: Sequence[str] = field(default_factory=list)  # With none, the engines run on the CPU platform.
    store_options: Mapping[str, Any] = field(default_factory=dict)
    drain_seconds: float = 30
    admin_port: int | None = None

    def services(self, reserve_port: Callable[[], int]) -> list[Service]:
        """In the order to start them. They stop in reverse, so the proxy drains while the engines still serve."""
        pool = _pool(self.pool_size, reserve_port(), bool(self.npus)) if self.pool_size else None
        plans = [
            _plan_engine(f"{role}-{index}", role, flags)
            for role, flags_by_engine in (("prefill", self.prefill_flags), ("decode", self.decode_flags))
            for index, flags in enumerate(flags_by_engine)
        ]
        environments = self._environments([plan.devices for plan in plans])
        stop_seconds = self.drain_seconds + EXIT_SECONDS
        engines, proxy_flags = [], []
        for plan, env in zip(plans, environments, strict=True):
            port = reserve_port()
            command = [*_VLLM, "serve", self.model, "--host", "127.0.0.1", "--port", str(port)]
            command += ["--shutdown-timeout", str(math.ceil(self.drain_seconds))]
            command += ["--disable-access-log-for-endpoints", "/health,/metrics", *plan.other_flags]
            command += ["--kv-transfer-config", json.dumps(self._kv_config(plan.role, plan.kv_config, pool))]
            engines.append(Service(plan.name, command, port, env=env, stop_seconds=stop_seconds, role=plan.role))
            proxy_flags += [f"--{plan.role}", engines[-1].url]
        command = [*_ASCEND_KV, "proxy", "--drain-seconds", f"{self.drain_seconds:g}"]
        command += ["--admin-port", str(self.admin_port)] if self.admin_port else []
        command += ["--host", self.host, "--port", str(self.port), *proxy_flags]
        proxy = Service("proxy", command, self.port, self.host, stop_seconds=stop_seconds)
        return [*([pool] if pool else []), *engines, proxy]

    def _kv_config(self, role: str, given: dict[str, Any], pool: Service | None) -> dict[str, Any]:
        handoff = {"kv_connector": "AscendKVLayerwiseConnector", **given, "kv_role": _KV_ROLES[role]}
        if pool is None:
            return handoff
        store = {
            "kv_connector": "AscendKVStoreConnector",
            "kv_role": _STORE_ROLES[role],
            "kv_connector_extra_config": {**self.store_options, "master": f"{pool.host}:{pool.port}"},
        }
        return {
            **{name: handoff[name] for name in ("kv_role", "kv_load_failure_policy") if name in handoff},
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": [handoff, store]},
        }

    def _environments(self, devices: Sequence[int]) -> list[dict[str, str]]:
        """Each engine's environment variables, given how many devices each one takes."""
        if not self.npus:
            threads = max(1, len(os.sched_getaffinity(0)) // sum(devices))
            defaults = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
            env = {name: os.environ.get(name) or value for name, value in defaults.items()}
            return [{cpu_platform.VARIABLE: os.environ.get(cpu_platform.VARIABLE) or "paged", **env} for _ in devices]
        if sum(devices) > len(self.npus):
            raise LaunchError(f"These engines need {sum(devices)} NPUs, but there are {len(self.npus)}.")
        free = iter(self.npus)
        return [{VISIBLE_DEVICES: ",".join(next(free) for _ in range(count))} for count in devices]


def available_npus() -> list[str]:
    """The ids of the NPUs to use. Empty if there are none, or if the CPU platform is asked for."""
    if importlib.util.find_spec("vllm") is None:
        raise LaunchError("vLLM is not installed. Install vllm-ascend, or vllm-ascend-kv[cpu] to try it.")
    if os.environ.get(cpu_platform.VARIABLE):
        return []
    from vllm_ascend_kv.memory.device import npu_count

    count = npu_count()
    listed = [name.strip() for name in os.environ.get(VISIBLE_DEVICES, "").split(",") if name.strip()]
    return listed[:count] or [str(index) for index in range(count)]


def shared_secret() -> Mapping[str, str]:
    """The variables that authenticate the processes to each other, made up where the user has set none."""
    return {name: os.environ.get(name) or secrets.token_urlsafe(32) for name in (SECRET_VARIABLE, ADMIN_TOKEN_VARIABLE)}


def _pool(size: str, port: int, on_npu: bool) -> Service:
    """On Ascend it lends through the first NPU, so that its memory outlives a restarted engine."""
    command = [*_ASCEND_KV, "pool", "--port", str(port), "--size", size, *(["--device", "0"] if on_npu else [])]
    return Service("pool", command, port, health_route=None)


def _plan_engine(name: str, role: str, flags: Sequence[str]) -> _EnginePlan:
    flags = [_FLAG_NAME.sub(lambda match: match[0].replace("_", "-"), flag) for flag in flags]  # As vLLM does.
    if any(flag.startswith("--kv-transfer-config.") for flag in flags):
        raise LaunchError("Give --kv-transfer-config as one JSON object.")
    sizes = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for kind, short in _PARALLEL_FLAGS.items():
        sizes.add_argument(f"--{kind}-parallel-size", short, type=int, default=1)
    config = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    config.add_argument("--kv-transfer-config", type=json.loads, default={})
    try:
        devices = vars(sizes.parse_known_args(flags)[0]).values()
        found, others = config.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise LaunchError(str(error)) from None
    if min(devices) < 1:
        raise LaunchError("A parallel size must be at least 1.")
    if not isinstance(found.kv_transfer_config, dict):
        raise LaunchError("--kv-transfer-config must be a JSON object.")
    return _EnginePlan(name, role, math.prod(devices), found.kv_transfer_config, others)
