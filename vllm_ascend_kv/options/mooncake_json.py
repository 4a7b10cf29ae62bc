"""How to reach the pool: from our options, else from Mooncake's variables, else from the file MOONCAKE_CONFIG_PATH."""

import io
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import hjson
import msgspec

from vllm_ascend_kv.options.connectors import StoreOptions
from vllm_ascend_kv.options.parsing import OptionError, Size, convert, field_types, log_once, near_miss, parse_fields

PEER_TO_PEER = "P2PHANDSHAKE"
ETCD = "etcd://"  # Begins the address of masters in high-availability mode, which elect their leader there.
_OTHER_SPELLINGS = {"enable_offload": "enable_ssd_offload", "master_server_addr": "master_server_address"}
_WITHOUT_EFFECT = (
    *("local_hostname", "use_ascend_direct", "prefer_alloc_in_same_node", "device_name_per_gpu", "alloc_in_same_node"),
    *("enable_ssd_prefetch", "ssd_prefetch_cooldown_sec", "ssd_prefetch_dedup_ttl_sec"),
)
_MARK = "\uffff"  # Precedes a line number in `_with_line_numbers`. Unicode keeps this code point out of text.


class PoolSettings(msgspec.Struct, frozen=True):
    """What Mooncake's store client is set up with. The fields are named as in mooncake.json."""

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
    ssd_offload_size: Size = Size(0)  # Ours alone. Zero leaves the quota to Mooncake's variables.


class _JsonObject(NamedTuple):
    """An object as the file has it: in order, and with any repeated keys."""

    pairs: list[tuple[str, Any]]


def split_master(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?):(\d{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[2]) < 65536:
        raise OptionError(f"the pool's master must be given as HOST:PORT, not {address!r}")
    return match[1].strip("[]"), int(match[2])


def etcd_members(address: str) -> list[str]:
    """Each HOST:PORT of an `etcd://` address, or none for a lone master's. Raises OptionError if it is neither."""
    members = address.removeprefix(ETCD).split(";") if address.startswith(ETCD) else []
    try:
        for each in members or [address]:
            split_master(each)
    except OptionError:
        if "://" not in address:
            raise
        raise OptionError(
            f"masters in high-availability mode must be given as {ETCD}HOST:PORT;HOST:PORT, not {address!r}"
        ) from None
    return members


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
    etcd_members(values["master_server_address"])
    if values.get("enable_ssd_offload") and not os.path.isabs(values.get("ssd_offload_path", "")):
        raise OptionError(f"{path}: 'enable_ssd_offload' needs an absolute 'ssd_offload_path'")
    return PoolSettings(**values)


def read_file(path: Path) -> dict[str, Any]:
    """The fields of `PoolSettings` that the file sets. An error names the line."""
    given, places = _load(path)

    def subject(key: str) -> str:
        return f"{places[key]}: {key!r}"

    def dismiss(key: str, value: Any) -> None:
        if key in _WITHOUT_EFFECT:
            log_once(f"{subject(key)} has no effect here.")
        elif nearest := near_miss(key.lower().strip(), types):
            raise OptionError(f"{subject(key)} is not a setting; did you mean {nearest!r}?")
        elif key != "mode":
            log_once(f"{subject(key)} is not a setting of this store, and is ignored.")

    types = field_types(PoolSettings)
    filled = {}
    for key, value in given.items():
        is_setting = _OTHER_SPELLINGS.get(key, key) in types
        if is_setting and isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value:
            raise OptionError(f"{subject(key)} has bytes that are not UTF-8; save the file as UTF-8")
        if not is_setting or value not in (None, ""):
            filled[key] = value.strip() if isinstance(value, str) else value
    values = parse_fields(
        filled, types, spellings=_OTHER_SPELLINGS, subject=subject, on_unknown=dismiss, last_spelling_wins=True
    )
    # Under vllm-ascend's and vLLM's stores a worker lends the pool 1 GiB unless the file says otherwise.
    values.setdefault("global_segment_size", Size(0 if given.get("mode") == "standalone-store" else 1 << 30))
    if values.get("metadata_server", "").upper() == PEER_TO_PEER:
        values["metadata_server"] = PEER_TO_PEER
    values["protocol"] = values.get("protocol", "").lower()
    if not re.fullmatch(r"[a-z_]*", values["protocol"]):
        raise OptionError(f"{places['protocol']}: {given['protocol']!r} is not a protocol, such as 'tcp'")
    if "master_server_address" in values:
        try:
            etcd_members(values["master_server_address"])
        except OptionError as error:
            key = [key for key in filled if _OTHER_SPELLINGS.get(key, key) == "master_server_address"][-1]
            raise OptionError(f"{places[key]}: {error}") from None
    return values


def _load(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The value of each key of the file, and its place as "PATH, line N"."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read {path}, which MOONCAKE_CONFIG_PATH names: {error.strerror}") from None
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()
    plain, numbered = _parse(path, text), _parse(path, _with_line_numbers(text))

    # Hjson reads a value without quotes up to the end of its line, with any comma, comment or further key.
    if unquoted := re.search(rf"#{_MARK}(\d+)", json.dumps(numbered, ensure_ascii=False)):
        line = _excerpt(text, int(unquoted[1]))
        raise OptionError(f"{path}, line {unquoted[1]}: expected a number, true, false, null or text in quotes: {line}")
    given: dict[str, Any] = {}
    places: dict[str, str] = {}
    for (key, value), (numbered_key, _) in zip(plain.pairs, numbered.pairs, strict=True):
        mark = re.search(rf"{_MARK}(\d+)", numbered_key)
        number = int(mark[1]) if mark else text.partition(key or '""')[0].count("\n") + 1
        place = places.setdefault(key, f"{path}, line {number}")
        # Hjson also takes keys without quotes, so a stray character before a quoted key would make it another key.
        if not key.isidentifier() and f'"{key}"' not in text and re.search(rf"{re.escape(key)}\s*:", text):
            raise OptionError(f"{place}: expected a key in plain double quotes, not {key!r}")
        if repr(given.setdefault(key, value)) != repr(value):
            raise OptionError(f"{place}: {key!r} is given again later, with another value")
    return given, places


def _parse(path: Path, text: str) -> _JsonObject:
    """Hjson is a superset of JSON that has //, # and /* */ comments and trailing commas."""
    try:
        parsed = hjson.loads(text, object_pairs_hook=_JsonObject)
    except hjson.HjsonDecodeError as error:
        cause = f"{error.msg.removesuffix(' %r at')}: {_excerpt(text, error.lineno)}"
        raise OptionError(f"{path}, line {error.lineno}, column {error.colno}: {cause}") from None
    except IndexError:  # hjson runs off the end of the text.
        number = text[: max(text.rfind("/*"), text.rfind("'" * 3), 0)].count("\n") + 1
        raise OptionError(f"{path}, line {number}: a comment or string is never closed") from None
    except (RecursionError, OverflowError, ValueError) as error:  # Nesting too deep, or a number too long, for Python.
        raise OptionError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(parsed, _JsonObject):
        raise OptionError(f"{path}, line 1: the file must hold one JSON object")
    return parsed


def _with_line_numbers(text: str) -> str:
    """A copy whose parse shows what hjson does not report: where each key is, and which values lack quotes.

    The line's number is added to each word before a colon, and as a comment that only an unquoted value takes in.
    """
    return "\n".join(
        re.sub(r"""(?<=\w)(?=["']?\s*:)""", f"{_MARK}{number}", line) + f" #{_MARK}{number}"
        for number, line in enumerate(text.split("\n"), 1)
    )


def _excerpt(text: str, line_number: int) -> str:
    return repr(text.split("\n")[line_number - 1].strip()[:120])
