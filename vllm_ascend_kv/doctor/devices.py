"""Checks that load PyTorch, CANN and Mooncake. They run in a process of their own."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_ascend_kv.doctor.findings import Finding
from vllm_ascend_kv.doctor.installation import REPORT_A_BUG, npu_nodes
from vllm_ascend_kv.doctor.links import check_links
from vllm_ascend_kv.doctor.pattern import copy_locally
from vllm_ascend_kv.memory.device import Device, Npu, npu_count, open_device
from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.transport.hixl import Releases, chip_of


@contextmanager
def check_devices(index: int, pool: PoolSettings | None = None) -> Iterator[list[Finding]]:
    count = npu_count()
    if count and index >= count:
        yield [Finding("problem", "devices", f"There is no NPU {index}.", f"Give --device 0 to {count - 1}.")]
        return
    device = open_device(index)
    links = check_links(os.environ, chip_of(device.name), Releases.installed(), pool) if isinstance(device, Npu) else ()
    yield [*_describe(device, count), *links, *_check_copier(device), *_load_mooncake()]


def _describe(device: Device, count: int) -> Iterator[Finding]:
    cpu_layout = os.environ.get("ASCEND_KV_CPU")
    if isinstance(device, Npu):
        yield Finding("ok", "devices", f"{count} NPUs; number {device.index} is an {device.name}.")
        if "310P" in device.name:
            yield Finding("problem", "devices", "vllm-ascend allows no KV connector on a 310P.", "Use A2, A3 or A5.")
        if cpu_layout:
            yield Finding("problem", "devices", "ASCEND_KV_CPU would run vLLM on the CPU.", "Unset ASCEND_KV_CPU.")
    elif npu_nodes():
        remedy = "Install torch-npu, source CANN's set_env.sh, and check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES."
        yield Finding("problem", "devices", "This host has NPUs, but PyTorch sees none.", remedy)
    elif cpu_layout:
        yield Finding("ok", "devices", f"No NPU; vLLM runs on the CPU with the {cpu_layout} layout.")
    else:
        remedy = "Give a container /dev/davinci* and the driver, or set ASCEND_KV_CPU=split to run vLLM on the CPU."
        yield Finding("note", "devices", "No NPU.", remedy)


def _check_copier(device: Device) -> Iterator[Finding]:
    try:
        for direction, speeds in copy_locally(device).items():
            yield Finding("ok", "copier", f"Verified {direction}.", gb_per_second=speeds)
    except Exception as error:
        yield Finding("problem", "copier", f"{type(error).__name__}: {error}", REPORT_A_BUG)
    if isinstance(device, Npu):
        for kind, present in (("batched", device.acl.has_batches), ("2D", device.acl.has_2d_copies)):
            if not present:
                summary = f"This CANN or chip has no {kind} copies, so scattered runs take more device calls."
                yield Finding("warning", "copier", summary, "Upgrade to the CANN that your vllm-ascend release names.")


def _load_mooncake() -> Iterator[Finding]:
    try:
        importlib.import_module("mooncake.engine")
    except ModuleNotFoundError:
        return  # The check of versions says so.
    except ImportError as error:
        remedy = "Install libibverbs1, libnuma1 and libcurl4; for the NPU build, source CANN's set_env.sh."
        yield Finding("problem", "Mooncake", f"It does not load: {error}", remedy)
