"""Puts P's use of its prefix cache into D's usage figures, where all that D has received counts as a cache hit."""

import re
from typing import Any, NamedTuple

# The prompt's tokens that were read from the cache and written to it. vLLM 0.23 reports no writes.
_READ, _WRITTEN = "cached_tokens", ("created_cache_tokens", "cache_write_tokens")
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
# The Messages API has them beside `input_tokens`, which counts only the rest.
_ANTHROPIC_READ, _ANTHROPIC_WRITTEN = "cache_read_input_tokens", "cache_creation_input_tokens"

# Quotes inside a JSON string are escaped, so generated text cannot look like this.
MARKER = re.compile(rb'"cache(?:d_tokens|_read_input_tokens)":')


class PromptUsage(NamedTuple):
    """What an engine says about a prompt's tokens. What it does not say is 0."""

    total: int = 0
    read: int = 0
    written: int = 0

    @classmethod
    def of(cls, usage: Any) -> "PromptUsage":
        if not isinstance(usage, dict):
            return cls()
        total = _count(usage, "prompt_tokens", "input_tokens")
        if details := _details_of(usage):
            return cls(total, _count(details, _READ), _count(details, *_WRITTEN))
        read, written = _count(usage, _ANTHROPIC_READ), _count(usage, _ANTHROPIC_WRITTEN)
        return cls(total + read + written, read, written)

    def put_into(self, usage: dict[str, Any]) -> None:
        """Replaces the cache figures that `usage` has, and keeps its total."""
        if details := _details_of(usage):
            _replace(details, {_READ: self.read} | dict.fromkeys(_WRITTEN, self.written))
            if isinstance(turns := details.get("cached_tokens_per_turn"), list) and turns:
                turns[0] = self.read
        elif _ANTHROPIC_READ in usage:
            total = self.of(usage).total
            _replace(usage, {_ANTHROPIC_READ: self.read, _ANTHROPIC_WRITTEN: self.written})
            usage["input_tokens"] = max(0, total - _count(usage, _ANTHROPIC_READ) - _count(usage, _ANTHROPIC_WRITTEN))


def _details_of(usage: dict[str, Any]) -> dict[str, Any] | None:
    return next((details for details in map(usage.get, _DETAILS) if isinstance(details, dict)), None)


def _count(figures: dict[str, Any], *names: str) -> int:
    return next((count for count in map(figures.get, names) if isinstance(count, int) and count >= 0), 0)


def _replace(figures: dict[str, Any], new: dict[str, int]) -> None:
    figures.update({name: count for name, count in new.items() if figures.get(name) is not None})
