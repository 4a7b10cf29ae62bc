"""Turns what an operator wrote into a typed value, or into an error that names the setting."""

import difflib
import functools
import json
import logging
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import msgspec

logger = logging.getLogger("vllm.ascend_kv")

_SIZE = re.compile(r"\s*(\d{1,19}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)
BRIEF = reprlib.Repr()  # Shortens a value for an error message: an operator's value may be of any length and depth.
BRIEF.maxstring = 80


class OptionError(ValueError):
    """The configuration is wrong. The message names the option."""


class Size(int):
    """A number of bytes, also written as "512MiB" or "1 GB". As in Mooncake, every unit is a power of 1024."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        if isinstance(value, bool) or not (match := _SIZE.fullmatch(str(value))):
            raise ValueError(f"{BRIEF.repr(value)} is not a size such as 1048576, '512MiB' or '1 GB'")
        return cls(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


class PositiveInteger(int):
    """A whole number above 0, written in decimal digits alone."""

    @classmethod
    def parse(cls, value: object) -> "PositiveInteger":
        if not (digits := str(value).strip()).isdecimal() or int(digits) < 1:
            raise ValueError("it must be a whole number above 0")
        return cls(digits)


def field_types(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def parse_fields(
    given: Mapping[str, Any],
    types: Mapping[str, Any],
    *,
    spellings: Mapping[str, str],
    subject: Callable[[str], str] = str,
    on_unknown: Callable[[str, Any], None] = lambda key, value: None,
    last_spelling_wins: bool = False,
) -> dict[str, Any]:
    """The values of `given`, each under its field's name and converted to that field's type.

    `spellings` maps other keys to the fields that they set. Two keys for one field must agree, unless
    `last_spelling_wins`. `subject` names a key in an error. `on_unknown` logs or refuses a key that sets no field.
    """
    values: dict[str, Any] = {}
    written_as: dict[str, str] = {}
    for key, value in given.items():
        if (field := spellings.get(key, key)) not in types:
            on_unknown(key, value)
            continue
        converted = convert(subject(key), value, types[field])
        if values.get(field, converted) != converted and not last_spelling_wins:
            raise OptionError(f"options {written_as[field]!r} and {key!r} mean the same and disagree; keep one")
        values[field], written_as[field] = converted, key
    return values


def convert(subject: str, value: Any, wanted: Any) -> Any:
    """`value` as the type `wanted`, or an error that begins with `subject`."""
    try:
        # Refuse a lone surrogate here, where the option can be named. It would fail later, when a message is encoded.
        json.dumps(value, ensure_ascii=False, default=str).encode()
        return msgspec.convert(value, wanted, strict=False, dec_hook=lambda kind, text: kind.parse(text))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        is_choice = getattr(wanted, "__origin__", None) is Literal and isinstance(value, str)
        why = nearest_valid(value, wanted.__args__) if is_choice else error
        raise OptionError(f"{subject} cannot be {BRIEF.repr(value)}: {why}") from None


def near_miss(given: str, valid: Iterable[str]) -> str | None:
    """The valid name of which `given` is probably a misspelling."""
    return next(iter(difflib.get_close_matches(given, valid, n=1, cutoff=0.85)), None)


def nearest_valid(given: str, valid: tuple[str, ...]) -> str:
    nearest = difflib.get_close_matches(given, valid, n=1, cutoff=0)[0]
    return f"the nearest valid one is {nearest!r} (all: {', '.join(valid)})"


@functools.cache
def log_once(message: str) -> None:
    logger.warning(message)
