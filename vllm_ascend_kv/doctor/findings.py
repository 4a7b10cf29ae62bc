"""What the doctor reports."""

from typing import Literal

import msgspec

Status = Literal["ok", "note", "warning", "problem"]


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """Every warning and problem has a remedy. Only a problem makes the command fail."""

    status: Status
    topic: str
    summary: str
    remedy: str = ""
    gb_per_second: dict[str, float] = {}
