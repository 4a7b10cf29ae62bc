"""Every option of `kv_connector_extra_config`, validated in one place."""

import difflib
import functools
import logging
import os
import re
import socket
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec

logger = logging.getLogger("vllm.ascend_kv")

Seconds = Annotated[float, msgspec.Meta(gt=0, le=86400)]
_OLD_STORE_NAMES = ("MooncakeConnectorStoreV1", "AscendStoreConnector")
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)


class OptionError(ValueError):
    """The configuration is wrong. The message names the option."""


class Size(int):
    """A number of bytes, also written as "512MiB" or "1 GB". As in Mooncake, every unit is a power of 1024."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        if isinstance(value, bool) or not (match := _SIZE.fullmatch(str(value))):
            raise ValueError(f"{value!r} is not a size such as 1048576, '512MiB' or '1 GB'")
        return cls(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What every connector accepts."""

    host: str | None = None
    weights_id: str | None = None

    # Options of the connectors that ours replace. `prefill` and `decode` stay legal because vllm-ascend reads them.
    RENAMED: ClassVar[dict[str, str]] = {}
    UNNEEDED: ClassVar[dict[str, str]] = {
        "prefill": "peers learn each other's parallel sizes",
        "decode": "peers learn each other's parallel sizes",
        "use_ascend_direct": "the Ascend transport is chosen by itself on an NPU",
    }
    REFUSED: ClassVar[dict[str, str]] = {}

    @classmethod
    def translate(cls, given: dict[str, Any]) -> None:
        """Rewrite, in place, the old options that need more than a table."""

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
    transport: Literal["mooncake", "hccl", "datadist"] = "mooncake"
    ports: str | None = None
    staging_size: Size = Size(128 << 20)
    host_size: Size = Size(4 << 30)
    verify: bool = False
    lease_seconds: Seconds = 10.0
    offer_seconds: Seconds = 20.0
    metaservers: tuple[str, ...] | None = None
    trace_file: str | None = None

    UNNEEDED: ClassVar[dict[str, str]] = {
        **Options.UNNEEDED,
        "use_layerwise": "the connector's name decides",
        "qos_priority": "it has no effect here; set Mooncake's ASCEND_RDMA_TC and ASCEND_RDMA_SL to prioritise KV",
    }
    REFUSED: ClassVar[dict[str, str]] = {
        "tls_config": "it would not be applied; use ASCEND_KV_SECRET, and SSL_CERT_FILE for an https metaserver",
    }

    def __post_init__(self) -> None:
        if self.staging_size < 1 << 20:
            raise ValueError(f"'staging_size' must be at least 1MiB, not {self.staging_size} bytes")
        self.port_range()

    @classmethod
    def translate(cls, given: dict[str, Any]) -> None:
        tls = given.get("tls_config")
        if isinstance(tls, dict) and all(str(value).lower() in ("false", "none", "", "0") for value in tls.values()):
            del given["tls_config"]
            log_once("Option 'tls_config' is no longer needed: it turns nothing on.")
        for variable in ("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "VLLM_NIXL_ABORT_REQUEST_TIMEOUT"):
            if os.environ.get(variable) and "offer_seconds" not in given:
                given["offer_seconds"] = _convert(variable, os.environ[variable], Seconds)
        for variable in (
            "VLLM_ASCEND_LLMDD_RPC_IP",
            "VLLM_ASCEND_LLMDD_RPC_PORT",
            "DISAGGREGATED_PREFILL_RANK_TABLE_PATH",
        ):
            if os.environ.get(variable):
                log_once(
                    f"{variable} is no longer needed: addresses are discovered. See the options 'host' and 'ports'."
                )

    def port_range(self) -> range | None:
        if self.ports is None:
            return None
        match = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", self.ports)
        if not match or not 0 < int(match[1]) <= int(match[2]) < 65536:
            raise ValueError(f"'ports' must be a range such as '28000-28099', not {self.ports!r}")
        return range(int(match[1]), int(match[2]) + 1)


class StoreOptions(Options, frozen=True, kw_only=True):
    host_size: Size = Size(4 << 30)
    master: str | None = None
    segment_size: Size | None = None
    load: bool | None = None  # These two follow `kv_role` unless they are set.
    save: bool | None = None
    save_decode_cache: bool = False
    restore: bool = True
    load_async: bool = True
    use_layerwise: bool = False
    lookup_seconds: Seconds = 0.5
    fetch_seconds: Seconds = 3.0

    RENAMED: ClassVar[dict[str, str]] = {
        "enable_lookup": "load",
        "consumer_is_to_load": "load",
        "consumer_is_to_put": "save",
    }
    UNNEEDED: ClassVar[dict[str, str]] = {
        **Options.UNNEEDED,
        **dict.fromkeys(
            ("lookup_rpc_port", "mooncake_rpc_port", "use_scheduler_lookup", "lookup_async"),
            "the scheduler asks the pool itself, on a thread",
        ),
        **dict.fromkeys(
            ("prefill_pp_size", "prefill_pp_layer_partition", "store_tp_size"),
            "engines of any TP and PP share the pool's entries",
        ),
        **dict.fromkeys(
            ("layerwise_prefetch_layers", "layerwise_max_transfer_blocks", "layerwise_max_transfer_bytes"),
            "layers are loaded from host memory, as far ahead as they can be",
        ),
        "backend": "the pool is always a Mooncake Store",
        "discard_partial_chunks": "only full blocks are stored",
        "qos_priority": HandoffOptions.UNNEEDED["qos_priority"],
    }
    REFUSED: ClassVar[dict[str, str]] = dict.fromkeys(
        ("layerwise_num_shared_buffers", "layerwise_independent_layers"), "every layer keeps its own KV cache"
    )

    @classmethod
    def translate(cls, given: dict[str, Any]) -> None:
        if str(given.get("backend", "mooncake")).lower() != "mooncake":
            raise OptionError(f"option 'backend' cannot be {given['backend']!r}: the pool is always a Mooncake Store")


OptionsT = TypeVar("OptionsT", bound=Options)


def parse_options(kind: type[OptionsT], extra_config: Mapping[str, Any] | None) -> OptionsT:
    """Numbers and booleans may be typed as strings. An old option is honoured, logged once, or refused."""
    given = dict(extra_config or {})
    kind.translate(given)
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values = {}
    for name, value in given.items():
        current = kind.RENAMED.get(name, name)
        if current in types:
            values[current] = _convert(name, value, types[current])
        elif name in kind.UNNEEDED:
            log_once(f"Option {name!r} is no longer needed: {kind.UNNEEDED[name]}.")
        elif name in kind.REFUSED:
            raise OptionError(f"option {name!r} is not supported: {kind.REFUSED[name]}")
        else:
            raise OptionError(f"unknown option {name!r}; {_nearest(name, list(types))}")
    try:
        return kind(**values)
    except ValueError as error:
        raise OptionError(f"option {error}") from None


def store_options(config: Any) -> StoreOptions:
    """The options, with what they leave open decided by `kv_role`."""
    is_consumer = config.kv_role == "kv_consumer"
    given = config.kv_connector_extra_config
    options = parse_options(StoreOptions, {k: v for k, v in given.items() if is_consumer or "consumer_is_" not in k})
    loads = config.kv_role != "kv_producer" or config.kv_connector in _OLD_STORE_NAMES  # Whose producers always did.
    return msgspec.structs.replace(
        options,
        load=loads if options.load is None else options.load,
        save=(not is_consumer or options.save_decode_cache) if options.save is None else options.save,
        load_async=options.load_async and not options.use_layerwise,
    )


def _convert(name: str, value: Any, wanted: Any) -> Any:
    try:
        return msgspec.convert(value, wanted, strict=False, dec_hook=lambda _, size: Size.parse(size))
    except msgspec.ValidationError as error:
        choices = wanted.__args__ if getattr(wanted, "__origin__", None) is Literal else ()
        raise OptionError(f"option {name!r} cannot be {value!r}: {_nearest(value, choices) or error}") from None


def _nearest(given: object, valid: list[str] | tuple[str, ...]) -> str:
    nearest = difflib.get_close_matches(str(given), valid, n=1, cutoff=0)
    return f"the nearest valid one is {nearest[0]!r} (all: {', '.join(valid)})" if nearest else ""


@functools.cache
def log_once(message: str) -> None:
    logger.warning(message)
