"""Checks of packages, CANN and the driver's files. None of them loads a library."""

import os
import platform
import re
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from vllm_ascend_kv.doctor.findings import Finding

DEVICES = Path("/dev")
HCCN_CONF = Path("/etc/hccn.conf")
DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")
SUPPORTED_VLLM = [(0, 23), (0, 35)]
MOONCAKE = "mooncake-transfer-engine"
OLDEST_MOONCAKE = "0.3.11.post1"  # What vllm-ascend's containers have.
REPORT_A_BUG = "Report this as a bug, with the output of `ascend-kv doctor --json`."


def npu_nodes() -> list[int]:
    """The physical ids of the NPUs that this host or container was given."""
    suffixes = (path.name.removeprefix("davinci") for path in DEVICES.glob("davinci*"))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for distribution in metadata.distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        if name in ("vllm-ascend-kv", "vllm", "vllm-ascend", "torch", "torch-npu") or name.startswith(MOONCAKE):
            versions.setdefault(name, distribution.version)
    cann_files: list[Path] = []
    if toolkit := os.environ.get("ASCEND_HOME_PATH"):
        for pattern in ("ascend_*_install.info", "*/ascend_*_install.info"):
            cann_files += sorted(Path(toolkit).glob(pattern))
    for name, paths in (("CANN", cann_files), ("driver", [DRIVER_INFO])):
        if version := next(filter(None, (_settings(path).get("version") for path in paths)), None):
            versions[name] = version
    return dict(sorted(versions.items()))


def _settings(path: Path) -> dict[str, str]:
    """A file of KEY=VALUE lines; empty if it cannot be read."""
    try:
        lines = path.read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {key.strip().lower(): value.strip() for key, _, value in (line.partition("=") for line in lines)}


def release(version: str, parts: int = 2) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:parts]))


def check_versions(versions: Mapping[str, str], has_npus: bool) -> Iterator[Finding]:
    yield Finding("ok", "versions", ", ".join(f"{name} {version}" for name, version in versions.items()))
    install = "follow vllm-ascend's installation guide" if has_npus else "pip install 'vllm-ascend-kv[cpu]'"
    for name in ("vllm", "vllm-ascend", "torch-npu") if has_npus else ("vllm",):
        if name not in versions:
            yield Finding("problem", name, f"{name} is not installed.", f"Use a vllm-ascend container, or {install}.")
    if "vllm" in versions and release(versions["vllm"]) not in SUPPORTED_VLLM:
        supported = " or ".join(f"{major}.{minor}" for major, minor in SUPPORTED_VLLM)
        yield Finding("warning", "vllm", f"vLLM {versions['vllm']} is untested.", f"Use vLLM {supported}.")
    for plugin, base in (("vllm-ascend", "vllm"), ("torch-npu", "torch")):
        if plugin in versions and base in versions and release(versions[plugin]) != release(versions[base]):
            summary = f"{plugin} {versions[plugin]} is not made for {base} {versions[base]}."
            yield Finding("problem", plugin, summary, f"Install {plugin} and {base} of the same release.")
    if has_npus and "CANN" not in versions:
        remedy = "Source CANN's set_env.sh, which sets ASCEND_HOME_PATH."
        yield Finding("warning", "CANN", "No CANN toolkit was found.", remedy)
    if "ascend_kv" not in os.environ.get("VLLM_PLUGINS", "ascend_kv").split(","):
        summary = "VLLM_PLUGINS keeps vLLM from finding the connectors."
        yield Finding("problem", "plugin", summary, "Add ascend_kv to VLLM_PLUGINS, or unset it.")
    yield from _check_mooncake({name: versions[name] for name in versions if name.startswith(MOONCAKE)}, has_npus)


def _check_mooncake(builds: Mapping[str, str], has_npus: bool) -> Iterator[Finding]:
    wanted = f"{MOONCAKE}-{'npu' if has_npus else 'non-cuda'}"
    replace = f"pip uninstall {' '.join(builds)} && pip install {wanted}"
    if not builds:
        summary = "No Mooncake wheel is installed. The default transport and the store's pool need Mooncake."
        yield Finding("warning", "Mooncake", summary, f"pip install {wanted}, unless you built it from source.")
    elif len(builds) > 1:
        yield Finding("problem", "Mooncake", f"{' and '.join(builds)} overwrite each other's files.", replace)
    else:
        ((name, version),) = builds.items()
        if name.endswith("-npu") != has_npus:
            reason = "cannot reach NPU memory" if has_npus else "needs an NPU"
            yield Finding("problem", "Mooncake", f"{name} {reason}.", replace)
        elif release(version, 3) < release(OLDEST_MOONCAKE, 3):
            remedy = f"pip install '{name}>={OLDEST_MOONCAKE}'"
            yield Finding("warning", "Mooncake", f"Version {version} is untested.", remedy)


def check_hccn(nodes: list[int]) -> Iterator[Finding]:
    """Checks hccn.conf, from which every Ascend transport takes the NPUs' own network addresses."""
    settings = _settings(HCCN_CONF)
    addresses = {node: settings.get(f"address_{node}") for node in nodes}
    if not nodes:
        yield Finding("note", "hccn.conf", "Not needed without an NPU.")
    elif not settings:
        remedy = f"Mount the host's file into the container: -v {HCCN_CONF}:{HCCN_CONF}:ro."
        yield Finding("problem", "hccn.conf", f"{HCCN_CONF} is missing, unreadable or empty.", remedy)
    elif missing := [node for node, address in addresses.items() if not address]:
        remedy = f"On the host: hccn_tool -i {missing[0]} -ip -s address IP netmask MASK."
        yield Finding("warning", "hccn.conf", f"NPUs {missing} have no address for RDMA to other hosts.", remedy)
    else:
        yield Finding("ok", "hccn.conf", ", ".join(f"NPU {node}: {address}" for node, address in addresses.items()))
