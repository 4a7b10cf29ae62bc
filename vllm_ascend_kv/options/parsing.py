"""Turns what an operator wrote into a typed value, or into an error that names the setting."""

import difflib
import functools
import json
import logging
import re
import reprlib
from typing import Any, Literal

import msgspec

logger = logging.getLogger("vllm.ascend_kv")

_SIZE = re.compile(r"\s*(\d{1,19}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)
BRIEF = reprlib.Repr()  # For values in messages, which may be of any length and depth.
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


def convert(subject: str, value: Any, wanted: Any) -> Any:
    """`value` as the type `wanted`, or an error that begins with `subject`."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()  # A lone surrogate would fail in a later message.
        return msgspec.convert(value, wanted, strict=False, dec_hook=lambda _, size: Size.parse(size))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        is_choice = getattr(wanted, "__origin__", None) is Literal and isinstance(value, str)
        why = nearest_valid(value, wanted.__args__) if is_choice else error
        raise OptionError(f"{subject} cannot be {BRIEF.repr(value)}: {why}") from None


def nearest_valid(given: str, valid: tuple[str, ...]) -> str:
    nearest = difflib.get_close_matches(given, valid, n=1, cutoff=0)[0]
    return f"the nearest valid one is {nearest!r} (all: {', '.join(valid)})"


@functools.cache
def log_once(message: str) -> None:
    logger.warning(message)
