"""How an NPU reaches the pool's memory, and which settings it needs for that. It loads no library.

The pool's segments are host memory. HIXL prefers HCCS within an A2 host or an A3 supernode, and plain HCCS cannot reach
another process's host memory, so the operator has to choose another way. docs/store.md lists them.
"""

import json
from collections.abc import Mapping, MutableMapping
from enum import Enum
from typing import Any, NamedTuple

from vllm_ascend_kv.options.mooncake_json import PEER_TO_PEER, PoolSettings
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.transport import hixl
from vllm_ascend_kv.transport.hixl import Chip, LinkMode, Releases

FABRIC = "ASCEND_ENABLE_USE_FABRIC_MEM"
FORCE_ROCE = "HCCL_INTRA_ROCE_ENABLE"
BUFFER_POOL = "ASCEND_BUFFER_POOL"
RESOURCES = "ASCEND_GLOBAL_RESOURCE_CONFIG"
SSD_BUFFER = "MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES"

FABRIC_UNIT = 1 << 30  # Fabric memory comes in multiples of this, and Mooncake does not round.
FABRIC_CANN, FABRIC_DRIVER = (9, 0), (25, 5)
STORE_SECTION_MOONCAKE = (0, 3, 12)  # The first release that reads the section "store" of RESOURCES.
LENDER_PORT = "26666"  # On the NPU's network card, where an engine of the same NPU has 16666.

_NEEDED = {
    Chip.A2: f"{FORCE_ROCE}=1",
    Chip.A3: f"{FABRIC}=1 (or {FORCE_ROCE}=1, which also takes the hand-off off HCCS)",
    Chip.A5: f"{hixl.MODE_VARIABLE}='{hixl.HIXL_CS_SETTING}' for UB, "
    f"""or {RESOURCES}='{{"comm_resource_config.protocol_desc":["uboe:device"]}}' for UBoE,""",
}


class PoolLink(Enum):
    """What carries the pool's bytes. The value is for the operator."""

    ROCE = "RoCE"
    FABRIC = "fabric memory"
    RELAY = "HIXL's relay buffers"
    A5 = "the A5's own links"


class PoolAccess(NamedTuple):
    """How one NPU's Mooncake client must be set up."""

    link: PoolLink
    own_engine: bool  # The client starts a transfer engine of its own, and does not share the hand-off's.


def set_pool_defaults(environment: MutableMapping[str, str], chip: Chip, releases: Releases) -> None:
    """Settle the variables that Mooncake would otherwise misread. Must come before `pool_access`."""
    # Mooncake takes any value for "on", where vllm-ascend takes only 1. And only an A3 has fabric memory.
    if environment.get(FABRIC) != "1" or chip is not Chip.A3:
        environment.pop(FABRIC, None)
    hixl.set_default_mode(environment, releases, chip)


def has_relay_buffers(environment: Mapping[str, str]) -> bool:
    return environment.get(BUFFER_POOL, "") not in ("", "0:0")


def pool_access(environment: Mapping[str, str], chip: Chip, releases: Releases, settings: PoolSettings) -> PoolAccess:
    """Raises OptionError, which names the setting that is needed, if the pool cannot work."""
    if FABRIC in environment:
        _check_fabric(environment, releases, settings)
        return PoolAccess(PoolLink.FABRIC, own_engine=True)

    # The section "store" replaces the rest, but only for an engine that the store starts. Of a Mooncake that was built
    # from source the release is unknown, and the section is taken at its word.
    resources = _resources(environment)
    is_too_old = bool(releases.mooncake) and releases.mooncake < STORE_SECTION_MOONCAKE
    has_section = "store" in resources and not is_too_old
    effective = resources["store"] if has_section else resources
    own_engine = has_section or settings.metadata_server != PEER_TO_PEER
    mode = hixl.link_mode({**environment, RESOURCES: json.dumps(effective)}, chip, releases)
    protocols = _comm_setting(effective, "protocol_desc") or []
    protocols = protocols if isinstance(protocols, list) else [protocols]

    if has_relay_buffers(environment) and mode is not LinkMode.COMM:
        raise OptionError(
            f"{BUFFER_POOL} works only in HIXL's link mode {LinkMode.COMM}, not in {mode}: unset it, or set "
            f"{hixl.MODE_VARIABLE}='' and name no protocol in {RESOURCES}"
        )
    if chip is Chip.A5:
        if mode is LinkMode.HIXL_CS:
            return PoolAccess(PoolLink.A5, own_engine)
    elif environment.get(FORCE_ROCE) == "1" or (protocols and all(str(each).startswith("roce:") for each in protocols)):
        return PoolAccess(PoolLink.ROCE, own_engine)
    elif has_relay_buffers(environment):
        return PoolAccess(PoolLink.RELAY, own_engine)

    message = (
        f"an {chip} cannot reach the pool's memory with these settings: set {_NEEDED[chip]} wherever the pool is used"
    )
    if "store" in resources and is_too_old:
        message += f". The section 'store' of {RESOURCES} needs Mooncake {_dotted(STORE_SECTION_MOONCAKE)} or later"
    raise OptionError(message)


def _check_fabric(environment: Mapping[str, str], releases: Releases, settings: PoolSettings) -> None:
    _resources(environment)
    for name, found, needed in (("CANN", releases.cann, FABRIC_CANN), ("driver", releases.driver, FABRIC_DRIVER)):
        if found and found < needed:
            raise OptionError(
                f"fabric memory needs {name} {_dotted(needed)}, not {_dotted(found)}: "
                f"unset {FABRIC}, and set {FORCE_ROCE}=1 or {BUFFER_POOL}=4:8"
            )
    if has_relay_buffers(environment):
        raise OptionError(f"Mooncake refuses {BUFFER_POOL} together with {FABRIC}=1: unset {BUFFER_POOL}")
    if (size := int(settings.global_segment_size)) % FABRIC_UNIT:
        raise OptionError(
            f"with {FABRIC}=1 a process lends whole GiB, not {size} bytes: set 'segment_size', 'global_segment_size' "
            f"or --size to {-(-size // FABRIC_UNIT)}GiB"
        )
    if settings.enable_ssd_offload and size:
        given = environment.get(SSD_BUFFER, "")  # Its default is 1.25 GiB.
        if not given.isdecimal() or not int(given) or int(given) % FABRIC_UNIT:
            raise OptionError(f"with {FABRIC}=1, SSD offload needs whole GiB: set {SSD_BUFFER}={FABRIC_UNIT}")


def leave_the_engines_port(environment: MutableMapping[str, str]) -> None:
    """Let this process lend memory through an NPU that an engine uses too, unless the operator has chosen a port."""
    resources = _resources(environment)
    for section in (resources, resources.get("store")):
        if section is not None and _comm_setting(section, "listen_port") is None:
            section["comm_resource_config.listen_port"] = LENDER_PORT
    environment[RESOURCES] = json.dumps(resources)


def _resources(environment: Mapping[str, str]) -> dict[str, Any]:
    text = environment.get(RESOURCES) or "{}"
    try:
        resources = json.loads(text)
    except ValueError:
        resources = None
    if not isinstance(resources, dict) or not isinstance(resources.get("store", {}), dict):
        raise OptionError(f"{RESOURCES} and its section 'store' must be JSON objects, not {text[:200]!r}")
    return resources


def _comm_setting(resources: Mapping[str, Any], name: str) -> Any:
    """A setting of `comm_resource_config`, which HIXL takes as a dotted key or nested."""
    section = resources.get("comm_resource_config")
    return resources.get(f"comm_resource_config.{name}", section.get(name) if isinstance(section, dict) else None)


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))
