"""The settings of HIXL, the CANN library under both Mooncake and LLM-DataDist: its link mode and its timeouts.

No call reports the link mode, so it is derived here as HIXL derives it. docs/transports.md lists the rules.
"""

import json
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping, MutableMapping
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from vllm_ascend_kv.options.parsing import OptionError

logger = logging.getLogger("vllm.ascend_kv")

MODE_VARIABLE = "ASCEND_LOCAL_COMM_RES"
HIXL_CS_SETTING = '{"version":"1.3"}'
HIXL_CS_CANN = (9, 1)
HIXL_CS_DRIVER = (25, 5)
DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")
TIMEOUT_MARGIN_MS = 3000  # Beyond the network card's retries, as in vllm-ascend.


class LinkMode(StrEnum):
    """How HIXL connects two NPUs. The values are HIXL's own names, and travel on the wire."""

    FABRIC = "fabric_mem"  # One address space across an A3 supernode.
    HIXL_CS = "hixl_cs"  # The new mode, in which a short run costs little.
    COMM = "comm"  # The old mode, with an HCCL communication domain for each link.


class Chip(StrEnum):
    """A generation of Ascend NPUs."""

    A2 = "A2"
    A3 = "A3"
    A5 = "A5"


def chip_of(device_name: str) -> Chip:
    """The chip behind `torch.npu.get_device_name`. An unknown one counts as an A2, which can do the least."""
    if device_name.startswith("Ascend910_93"):
        return Chip.A3
    return Chip.A5 if device_name.startswith(("Ascend950", "Ascend910_95")) else Chip.A2


class Releases(NamedTuple):
    """The releases of what lies under a link, as numbers. One that is unknown is `()`, and so older than any."""

    cann: tuple[int, ...] = ()
    driver: tuple[int, ...] = ()
    mooncake: tuple[int, ...] = ()

    @classmethod
    def installed(cls, environment: Mapping[str, str] = os.environ) -> "Releases":
        """Reads files only, and loads no library."""
        cann_files: list[Path] = []
        if toolkit := environment.get("ASCEND_HOME_PATH"):
            for pattern in ("ascend_*_install.info", "*/ascend_*_install.info"):
                cann_files += sorted(Path(toolkit).glob(pattern))
        return cls(_release_in(cann_files), _release_in([DRIVER_INFO]), _mooncake_release())

    @property
    def have_hixl_cs(self) -> bool:
        return self.cann >= HIXL_CS_CANN and self.driver >= HIXL_CS_DRIVER


def set_default_mode(environment: MutableMapping[str, str], releases: Releases, chip: Chip | None = None) -> None:
    """Choose hixl_cs where CANN and the driver have it, unless the operator has set the variable, even to nothing.

    Elsewhere the variable is set to nothing: were it unset, Mooncake 0.3.13 would choose hixl_cs whatever the driver.
    An A5 has no other mode, and Mooncake's relay buffers work only in comm.
    """
    relays = environment.get("ASCEND_BUFFER_POOL", "0:0") not in ("", "0:0")
    possible = chip is Chip.A5 or (releases.have_hixl_cs and not relays)
    environment.setdefault(MODE_VARIABLE, HIXL_CS_SETTING if possible else "")


def drop_relay_buffers(environment: MutableMapping[str, str], releases: Releases) -> None:
    """For an engine with no pool. A hand-off needs no relay buffers, and they would keep it from its peers' mode."""
    if releases.have_hixl_cs and MODE_VARIABLE not in environment and environment.pop("ASCEND_BUFFER_POOL", ""):
        logger.info("Ignoring ASCEND_BUFFER_POOL, which only a pool needs. To keep it, set %s=''.", MODE_VARIABLE)


def link_mode(environment: Mapping[str, str], chip: Chip, releases: Releases, *, of_pool: bool = False) -> LinkMode:
    """The mode of a Mooncake engine that starts with these variables. Raises OptionError if one is malformed.

    `of_pool` means an engine that Mooncake's store starts for itself. No other reads the variable for fabric memory.
    """
    if of_pool and "ASCEND_ENABLE_USE_FABRIC_MEM" in environment:  # Mooncake takes any value for "on".
        return LinkMode.FABRIC
    if environment.get(MODE_VARIABLE):
        return LinkMode.HIXL_CS if _json_object(environment, MODE_VARIABLE).get("version") == "1.3" else LinkMode.COMM
    if MODE_VARIABLE not in environment and releases.mooncake >= (0, 3, 13):
        return LinkMode.HIXL_CS
    if _names_protocols(environment) or (chip is Chip.A5 and releases.cann >= (9, 2)):
        return LinkMode.HIXL_CS
    return LinkMode.COMM


def log_mode(library: str, mode: LinkMode, chip: Chip, releases: Releases) -> None:
    """Say at start-up which mode a library runs in, and what keeps it from the faster one."""
    reason = ""
    if mode is LinkMode.COMM and releases.have_hixl_cs:
        reason = f", as {MODE_VARIABLE} or ASCEND_BUFFER_POOL asks. hixl_cs is faster"
    elif mode is LinkMode.COMM:
        reason = (
            f". The faster hixl_cs needs CANN {_dotted(HIXL_CS_CANN)} and driver {_dotted(HIXL_CS_DRIVER)}; "
            f"CANN is {_dotted(releases.cann)} and the driver is {_dotted(releases.driver)}"
        )
    logger.info("%s links this %s in the mode %s%s.", library, chip, mode, reason)


def mode_conflict(ours: str, theirs: str) -> str | None:
    """Why two workers cannot link, if their modes differ. An empty mode is unknown, so that the link is tried."""
    if ours and theirs and ours != theirs:
        return (
            f"the link mode is {theirs} on the peer and {ours} here. Set {MODE_VARIABLE} alike on both: to "
            f"'{HIXL_CS_SETTING}' for hixl_cs, which needs CANN {_dotted(HIXL_CS_CANN)} and driver "
            f"{_dotted(HIXL_CS_DRIVER)}, or to '' for comm"
        )
    return None


def card_timeout_ms(environment: Mapping[str, str]) -> int:
    """How long the network card may go on trying a transfer that gets no answer, with a margin.

    A shorter timeout fails transfers that the card would have saved, and their bytes may land afterwards.
    """
    exponent = _whole_number(environment, "HCCL_RDMA_TIMEOUT", 20, range(1, 32))  # 0 would mean "for ever".
    retries = _whole_number(environment, "HCCL_RDMA_RETRY_CNT", 7, range(8))
    return math.ceil(0.004096 * 2**exponent * (retries + 1)) + TIMEOUT_MARGIN_MS


def transfer_timeout_ms(environment: Mapping[str, str]) -> int:
    """The time that one transfer is given: the operator's `ASCEND_TRANSFER_TIMEOUT`, or else the card's timeout."""
    return _whole_number(environment, "ASCEND_TRANSFER_TIMEOUT", card_timeout_ms(environment), range(1, 1 << 31))


def _whole_number(environment: Mapping[str, str], name: str, default: int, valid: range) -> int:
    text = environment.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or int(text) not in valid:
        raise OptionError(f"{name} must be a whole number from {valid[0]} to {valid[-1]}, not {text!r}")
    return int(text)


def _names_protocols(environment: Mapping[str, str]) -> bool:
    resources = _json_object(environment, "ASCEND_GLOBAL_RESOURCE_CONFIG")
    section = resources.get("comm_resource_config")
    nested = section.get("protocol_desc") if isinstance(section, dict) else None
    return bool(nested or resources.get("comm_resource_config.protocol_desc"))


def _json_object(environment: Mapping[str, str], name: str) -> dict[str, Any]:
    text = environment.get(name) or "{}"
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise OptionError(f"{name} must be empty or a JSON object, not {text[:200]!r}")
    return value


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release)) or "not found"


def _release_in(paths: Iterable[Path]) -> tuple[int, ...]:
    """The first `version=` in these files of KEY=VALUE lines."""
    for path in paths:
        try:
            text = path.read_text(errors="replace")
        except OSError:
            continue
        if found := re.search(r"^[ \t]*version[ \t]*=(.+)", text, re.IGNORECASE | re.MULTILINE):
            return _numbers(found[1])
    return ()


def _mooncake_release() -> tuple[int, ...]:
    for build in ("-npu", "", "-non-cuda"):
        try:
            return _numbers(metadata.version(f"mooncake-transfer-engine{build}"))
        except metadata.PackageNotFoundError:
            continue
    return ()
