"""Runs the checks of one host, and prints findings."""

import os
from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text

from vllm_ascend_kv.doctor import installation
from vllm_ascend_kv.doctor.configuration import Configuration
from vllm_ascend_kv.doctor.findings import Finding
from vllm_ascend_kv.doctor.isolation import CheckFailed, isolated
from vllm_ascend_kv.doctor.ports import check_ports
from vllm_ascend_kv.doctor.scheduler import check_scheduler

_STYLES = {"ok": "green", "note": "blue", "warning": "yellow", "problem": "bold red"}
_VARIABLE_PREFIXES = ("ASCEND_", "HCCL_", "GLOO_", "MC_", "MOONCAKE_", "VLLM_")
_SECRET_WORDS = ("SECRET", "KEY", "TOKEN", "PASSWORD", "CREDENTIAL")


def examine(
    versions: Mapping[str, str], config: Configuration, additional_config: str | None, device: int, timeout: float
) -> Iterator[Finding]:
    nodes = installation.npu_nodes()
    yield from installation.check_versions(versions, has_npus=bool(nodes))
    try:
        with isolated(timeout, "vllm_ascend_kv.doctor.devices:check_devices", device, config.pool) as findings:
            yield from findings
    except CheckFailed as error:
        remedy = "Check that `python -c 'import torch, vllm_ascend_kv._native'` and, with NPUs, `npu-smi info` work."
        yield Finding("problem", "devices", f"The check failed: {error}", remedy)
    yield from installation.check_hccn(nodes)
    yield from check_ports(config.handoff, workers=max(1, len(nodes)))
    yield from config.findings
    yield from check_scheduler(additional_config, "vllm-ascend" in versions)


def environment() -> dict[str, str]:
    """The variables that bear on a transfer, fit to publish."""
    return {
        name: "(hidden)" if any(word in name.upper() for word in _SECRET_WORDS) or "@" in value else value
        for name, value in sorted(os.environ.items())
        if name.startswith(_VARIABLE_PREFIXES)
    }


def show(console: Console, finding: Finding) -> None:
    text = Text(finding.summary)
    for shape, speed in finding.gb_per_second.items():
        text.append(f"\n{speed:6.2f} GB/s  {shape}")
    if finding.remedy:
        text.append(f"\n{finding.remedy}", "italic")
    row = Table.grid(padding=(0, 2))
    row.add_column(width=7, no_wrap=True)
    row.add_column(width=13, no_wrap=True)
    row.add_column(overflow="fold")
    row.add_row(Text(finding.status, _STYLES[finding.status]), finding.topic, text)
    console.print(row)
