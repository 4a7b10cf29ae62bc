"""How to reach the pool: the option `master`, over the file that MOONCAKE_CONFIG_PATH names."""

import difflib
import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from vllm_ascend_kv.options.connectors import StoreOptions
from vllm_ascend_kv.options.parsing import OptionError, Size, convert, log_once

PEER_TO_PEER = "P2PHANDSHAKE"
_OTHER_SPELLINGS = {"enable_offload": "enable_ssd_offload", "master_server_addr": "master_server_address"}
_WITHOUT_EFFECT = (
    *("local_hostname", "use_ascend_direct", "prefer_alloc_in_same_node", "device_name_per_gpu", "alloc_in_same_node"),
    *("enable_ssd_prefetch", "ssd_prefetch_cooldown_sec", "ssd_prefetch_dedup_ttl_sec"),
)
_STRING = r'"(?:\\.|[^"\\\n])*"'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])")


class PoolSettings(msgspec.Struct, frozen=True):
    """The names are those of mooncake.json."""

    master_server_address: str = ""
    metadata_server: str = PEER_TO_PEER
    protocol: str = ""
    device_name: str = ""
    global_segment_size: Size = Size(0)
    local_buffer_size: Size = Size(0)
    preferred_segment: bool = False
    enable_ssd_offload: bool = False
    ssd_offload_path: str = ""
    tenant_id: str = "default"


def split_master(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?):(\d{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[2]) < 65536:
        raise OptionError(f"the pool's master must be given as HOST:PORT, not {address!r}")
    return match[1].strip("[]"), int(match[2])


def pool_settings(options: StoreOptions) -> PoolSettings | None:
    """None if no pool is configured."""
    path = os.environ.get("MOONCAKE_CONFIG_PATH") if options.READS_MOONCAKE_JSON else None
    if not path and not options.master:
        if options.segment_size:
            raise OptionError("option 'segment_size' needs a pool: set the option 'master' too")
        return None
    values = read_file(Path(path)) if path else {}
    if master := options.master or os.environ.get("MOONCAKE_MASTER"):
        values["master_server_address"] = master.strip()
    if options.segment_size is not None:
        values["global_segment_size"] = options.segment_size
    elif path and (size := os.environ.get("MOONCAKE_GLOBAL_SEGMENT_SIZE")):
        values["global_segment_size"] = convert("MOONCAKE_GLOBAL_SEGMENT_SIZE", size, Size)
    if not values.get("master_server_address"):
        raise OptionError(f"{path} has no 'master_server_address'; add it, or set the option 'master'")
    split_master(values["master_server_address"])
    if values.get("enable_ssd_offload") and not os.path.isabs(values.get("ssd_offload_path", "")):
        raise OptionError(f"{path}: 'enable_ssd_offload' needs an absolute 'ssd_offload_path'")
    return PoolSettings(**values)


def read_file(path: Path) -> dict[str, Any]:
    """Accepts any Unicode encoding and line ending, comments, trailing commas, and numbers in quotes."""
    text, given = _parse(path)
    types = {field.name: field.type for field in msgspec.structs.fields(PoolSettings)}
    # Both vllm-ascend and vLLM lend the pool memory unless they are told not to.
    values: dict[str, Any] = {"global_segment_size": Size(0 if given.get("mode") == "standalone-store" else 1 << 30)}
    for written, value in given.items():
        name, where = _OTHER_SPELLINGS.get(written, written), f"{_line_of(path, text, written)}: {written!r}"
        if name in types:
            if value is not None and value != "":
                values[name] = convert(where, value.strip() if isinstance(value, str) else value, types[name])
        elif name in _WITHOUT_EFFECT:
            log_once(f"{where} has no effect here.")
        elif nearest := difflib.get_close_matches(name.lower().strip(), types, n=1, cutoff=0.85):
            raise OptionError(f"{where} is not a setting; did you mean {nearest[0]!r}?")
        elif name != "mode":
            log_once(f"{where} is not a setting of this store, and is ignored.")
    if values.get("metadata_server", "").upper() == PEER_TO_PEER:
        values["metadata_server"] = PEER_TO_PEER
    values["protocol"] = values.get("protocol", "").lower()
    if not re.fullmatch(r"[a-z_]*", values["protocol"]):
        raise OptionError(f"{_line_of(path, text, 'protocol')}: {given['protocol']!r} is not a protocol, such as 'tcp'")
    if "master_server_address" in values:
        try:
            split_master(values["master_server_address"])
        except OptionError as error:
            raise OptionError(f"{_line_of(path, text, 'master_server_addr')}: {error}") from None
    return values


def _parse(path: Path) -> tuple[str, dict[str, Any]]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, value in pairs:
            if repr(dict(pairs)[name]) != repr(value):
                raise OptionError(f"{_line_of(path, text, name)}: {name!r} is given again later, with another value")
        return dict(pairs)

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read {path}, which MOONCAKE_CONFIG_PATH names: {error.strerror}") from None
    text = re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw), errors="replace"))
    for pattern in (_COMMENT, _TRAILING_COMMA):  # Blanked out, so that lines and columns stay where they are.
        text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        given = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1].strip()[:120]
        raise OptionError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}: {line!r}") from None
    except OptionError:
        raise
    except (RecursionError, ValueError) as error:  # Nesting too deep, or a number too long, for Python.
        raise OptionError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(given, dict):
        raise OptionError(f"{path}, line 1: the file must hold one JSON object")
    return text, given


def _line_of(path: Path, text: str, name: str) -> str:
    before = text.partition(f'"{name}')[0]
    return f"{path}, line {len(before.split(chr(10)))}"
