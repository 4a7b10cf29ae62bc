"""Turns a prefill engine's KV into a quantised decode engine's int8, in that engine's staging slots."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

# Returns what to multiply by and what to add, for each of a rank's channels or for all at once. The arithmetic is done
# in their dtype. It is called for every chunk, since a weight update can replace them.
Scales = Callable[[], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Quantiser:
    """Quantises rows that each hold one token's `channels` of one tensor. Any thread may use it."""

    scales: Scales
    dtype: torch.dtype  # Of the rows.
    channels: range

    @property
    def row_bytes(self) -> int:
        return len(self.channels) * self.dtype.itemsize

    def in_place(self, packed: torch.Tensor) -> None:
        """Replace the start of these bytes, which are whole rows, with their int8 values."""
        factor, offset = (self._of_channels(values).to(packed.device) for values in self.scales())
        rows = packed.view(self.dtype).view(-1, len(self.channels))
        values = (rows * factor).add_(offset).round_().clamp_(-128, 127)
        packed[: values.numel()].view(torch.int8).copy_(values.flatten())

    def _of_channels(self, values: torch.Tensor) -> torch.Tensor:
        return values if len(values) == 1 else values[self.channels.start : self.channels.stop]
