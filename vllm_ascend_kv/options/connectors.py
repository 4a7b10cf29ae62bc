"""Every option of `kv_connector_extra_config`, validated in one place."""

import os
import re
import socket
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeVar

import msgspec

from vllm_ascend_kv.options import names, old_options
from vllm_ascend_kv.options.parsing import (
    BRIEF,
    OptionError,
    Size,
    convert,
    field_types,
    log_once,
    near_miss,
    nearest_valid,
    parse_fields,
)

MAX_SECONDS = 86400
Seconds = Annotated[float, msgspec.Meta(gt=0, le=MAX_SECONDS)]
Count = Annotated[int, msgspec.Meta(gt=0, le=1 << 32)]
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("", "0", "false", "no", "off"), False)


class ConnectorConfig(Protocol):
    """The fields of vLLM's `KVTransferConfig` that decide a connector's options."""

    kv_connector: str
    kv_role: str | None
    kv_connector_extra_config: dict[str, Any]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What every connector accepts."""

    host: str | None = None
    weights_id: str | None = None

    OLD: ClassVar[old_options.OldOptions] = old_options.OldOptions()

    @classmethod
    def from_environment(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Values from the replaced connectors' environment variables, for options that `given` lacks."""
        return {}

    def namespace(self) -> dict[str, str]:
        """What the options add to the engine's fingerprint."""
        return {}

    def address(self, default: str) -> str:
        """The numeric address to listen on and to advertise."""
        host = self.host or default
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise OptionError(f"option 'host': cannot resolve {host!r}: {error}") from None
        address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        if address in ("0.0.0.0", "::"):
            raise OptionError(f"peers cannot reach {address}: set VLLM_HOST_IP or the option 'host' to this host's IP")
        return address


class HandoffOptions(Options, frozen=True, kw_only=True):
    """The options of the layerwise and pull connectors. docs/options.md describes each."""

    transport: Literal["mooncake", "hccl", "datadist"] = "mooncake"
    ports: str | None = None
    staging_size: Size = Size(128 << 20)
    host_size: Size = Size(4 << 30)
    share_host_tier: bool | None = None
    use_layerwise: bool = False
    verify: bool = False
    lease_seconds: Seconds = 10.0
    offer_seconds: Seconds = 20.0
    stall_seconds: Seconds | None = None  # By default a multiple of `lease_seconds`.
    metaservers: tuple[str, ...] | None = None
    trace_file: str | None = None

    OLD = old_options.HANDOFF

    def __post_init__(self) -> None:
        if self.staging_size < 1 << 20:
            raise ValueError(f"'staging_size' must be at least 1MiB, not {self.staging_size} bytes")
        self.port_range()

    @classmethod
    def from_environment(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        variable = next(filter(os.environ.get, old_options.OFFER_VARIABLES), None)
        if not variable or "offer_seconds" in given:
            return {}
        seconds = convert(variable, os.environ[variable], Annotated[float, msgspec.Meta(gt=0)])
        if seconds > MAX_SECONDS:
            log_once(f"{variable} is cut to {MAX_SECONDS} s, the longest 'offer_seconds'. Leases make it unnecessary.")
        return {"offer_seconds": min(seconds, MAX_SECONDS)}

    def port_range(self) -> range | None:
        if self.ports is None:
            return None
        match = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", self.ports)
        if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
            raise ValueError(f"'ports' must be a range such as '28000-28099', not {self.ports!r}")
        return range(int(match[1]), int(match[2]) + 1)


class StoreOptions(Options, frozen=True, kw_only=True):
    """The options of the store connector. docs/store.md describes each."""

    host_size: Size = Size(4 << 30)
    share_host_tier: bool | None = None  # By default, wherever shared memory can be pinned.
    master: str | None = None
    segment_size: Size | None = None
    load: bool | None = None  # `load` and `save` follow `kv_role` unless they are set.
    save: bool | None = None
    save_decode_cache: bool = False
    restore: bool = True
    load_async: bool = True
    use_layerwise: bool = False
    lookup_seconds: Seconds = 0.5
    fetch_seconds: Seconds = 3.0
    cache_prefix: str = ""

    OLD = old_options.STORE
    READS_MOONCAKE_JSON: ClassVar[bool] = True

    def namespace(self) -> dict[str, str]:
        return {"cache_prefix": self.cache_prefix} if self.cache_prefix else {}

    def host_bytes(self, workers: int, device_blocks: int, block_size: int, block_bytes: int) -> int:
        """The size of one worker's host tier, given the engine's workers and this worker's cache."""
        return self.host_size


class OffloadOptions(StoreOptions, frozen=True, kw_only=True):
    """The store under the name of a host-offload connector, with those connectors' ways to size host memory."""

    host_size: Size = Size(0)
    num_cpu_blocks: Count | None = None
    block_size: Count | None = None  # Tokens in each of the `num_cpu_blocks`. By default, the device's block size.
    cpu_bytes_to_use: Size | None = None  # For all workers together.
    offload_host_memory_ratio: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    enable_offload_prefix_caching: bool = True
    access_mode: Literal["read", "write", "readwrite"] = "readwrite"

    OLD = old_options.OFFLOAD
    READS_MOONCAKE_JSON = False

    def host_bytes(self, workers: int, device_blocks: int, block_size: int, block_bytes: int) -> int:
        if self.num_cpu_blocks:
            return self.num_cpu_blocks * (self.block_size or block_size) // block_size * block_bytes
        if self.host_size:
            return self.host_size
        if self.cpu_bytes_to_use is not None:
            return self.cpu_bytes_to_use // workers
        if self.offload_host_memory_ratio:
            return max(1, int(self.offload_host_memory_ratio * device_blocks)) * block_bytes
        return StoreOptions().host_size


OptionsT = TypeVar("OptionsT", bound=Options)


def parse_options(kind: type[OptionsT], extra_config: Mapping[str, Any] | None, name: str = "") -> OptionsT:
    """The options of the connector called `name`. An old option is honoured, logged once, or refused.

    Numbers and booleans may be typed as strings.
    """
    entry = names.NAMES.get(name)
    is_old_name = entry is not None and entry.owner != "this package"
    types = field_types(kind)
    values = parse_fields(
        extra_config or {},
        types,
        spellings=kind.OLD.renamed,
        subject=lambda key: f"option {key!r}",
        on_unknown=lambda key, value: _dismiss(kind, key, value, is_old_name),
    )
    for variable, text in kind.OLD.variables.items():
        if os.environ.get(variable, "0") not in ("", "0"):
            log_once(f"{variable} {text}.")
    defaults = parse_fields(entry.defaults if entry else {}, types, spellings={})
    values = defaults | kind.from_environment(values) | values
    try:
        return kind(**values)
    except ValueError as error:
        raise OptionError(f"option {error}") from None


def _dismiss(kind: type[Options], key: str, value: Any, is_old_name: bool) -> None:
    """Log or refuse a key that is none of our options."""
    old, valid = kind.OLD, kind.__struct_fields__
    if key in old_options.READ_BY_THE_ENGINE:
        return
    if key in old.unneeded:
        log_once(f"Option {key!r} is no longer needed: {old.unneeded[key]}.")
    elif key in old.refused:
        if not old.refused[key].allows(value):
            shown = f"cannot be {BRIEF.repr(value)}" if old.refused[key].names_back_end else "is not supported"
            raise OptionError(f"option {key!r} {shown}: {old.refused[key].reason}")
        log_once(f"Option {key!r} is no longer needed: this value changes nothing.")
    elif is_old_name and not near_miss(key, valid):
        # The replaced connectors ignore unknown keys, so a configuration that works with them may hold stray ones.
        log_once(f"Option {key!r} is ignored: neither this connector nor the one that it replaces reads it.")
    else:
        raise OptionError(f"unknown option {key!r}; {nearest_valid(key, valid)}")


def handoff_options(config: ConnectorConfig) -> HandoffOptions:
    """The options of a `KVTransferConfig`. `use_layerwise` counts only under names with `obeys_use_layerwise`."""
    name, given = config.kv_connector, config.kv_connector_extra_config
    options = parse_options(HandoffOptions, given, name)
    if "use_layerwise" in given and not (name in names.NAMES and names.NAMES[name].obeys_use_layerwise):
        log_once("Option 'use_layerwise' is no longer needed: the connector's name decides.")
        return msgspec.structs.replace(options, use_layerwise=False)
    return options


def store_options(config: ConnectorConfig) -> StoreOptions:
    """The options of a `KVTransferConfig`, with what they leave open decided by its name and `kv_role`."""
    name, is_consumer = config.kv_connector, config.kv_role == "kv_consumer"
    entry = names.NAMES.get(name, names.NAMES[names.STORE])
    given = {k: v for k, v in config.kv_connector_extra_config.items() if is_consumer or "consumer_is_" not in k}
    options = parse_options(OffloadOptions if entry.old_options is old_options.OFFLOAD else StoreOptions, given, name)
    if isinstance(options, OffloadOptions):  # The host-offload connectors that we replace ignore `kv_role`.
        loads = options.enable_offload_prefix_caching and options.access_mode != "write"
        saves = options.enable_offload_prefix_caching and options.access_mode != "read"
    else:  # vllm-ascend's store loads on a producer too.
        loads = config.kv_role != "kv_producer" or entry.owner == "vllm-ascend"
        saves = not is_consumer or options.save_decode_cache
    return msgspec.structs.replace(
        options,
        load=loads if options.load is None else options.load,
        save=saves if options.save is None else options.save,
        load_async=options.load_async and not options.use_layerwise,
    )


def takes_over() -> bool:
    """Whether ASCEND_KV_TAKE_OVER is on, so that the replaced connectors' names select ours."""
    value = os.environ.get(names.TAKE_OVER, "")
    if (is_on := _SWITCH.get(value.strip().lower())) is None:
        raise OptionError(f"{names.TAKE_OVER} must be 1 (on) or 0 (off), not {value!r}")
    return is_on
