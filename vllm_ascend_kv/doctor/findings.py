"""What the doctor reports."""

from typing import Literal

import msgspec

Severity = Literal["ok", "note", "warning", "problem"]


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """The result of one check. Every warning and problem has a remedy. Only a problem makes the command fail."""

    status: Severity
    topic: str
    summary: str
    remedy: str = ""
    gb_per_second: dict[str, float] = {}
