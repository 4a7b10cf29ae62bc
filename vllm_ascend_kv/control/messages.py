"""What every protocol on a `Channel` builds its messages from. A peer may send anything, so each field is bounded."""

from typing import Annotated

import msgspec

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
Text = Annotated[str, msgspec.Meta(max_length=4096)]
Number = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Travels as an array that starts with the class's name. A renamed class must keep that tag."""
