"""Hit policies. Each says which of a cache group's blocks a hit needs, and which are therefore worth saving."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from vllm_ascend_kv.memory.layout import CacheGroup


@dataclass
class Progress:
    """How far a request has come since vLLM last admitted it, in tokens."""

    start: int = 0  # Its latest step computes from `start` to `stop`. With drafts, both may count rejected ones.
    stop: int = 0
    prefill: int = 0  # Its length when it was admitted.
    has_ended: bool = False
    checkpoints: list[int] = field(default_factory=list)  # Where vLLM says that this step leaves a state behind.


@dataclass(frozen=True)
class HitPolicy:
    """The rules of full attention, which the other policies vary: a hit needs every block before it.

    Hits end at multiples of `alignment`, where a block of every group ends, or one token before. Blocks are named by
    their positions in the group's table. `length` is the number of the request's tokens.
    """

    group: CacheGroup
    alignment: int

    is_chain: ClassVar[bool] = True  # Whether a block is of no use without all those before it.

    def can_resume(self, tokens: int) -> bool:
        """Whether the blocks up to a boundary let a request go on from `tokens`, which may be just short of it."""
        return True

    def needed(self, local: int, tokens: int, length: int) -> range:
        """What takes a request from the `local` tokens that vLLM's own prefix cache has, to `tokens`."""
        blocks = self.group.needed_blocks(tokens)
        return range(max(blocks.start, local // self.group.block_size), blocks.stop)

    def useful(self, blocks: range) -> Sequence[int]:
        """Those of the blocks that some hit could need. Only they get keys."""
        return blocks

    def savable(self, blocks: range, progress: Progress, length: int) -> Sequence[int]:
        """Those of the full blocks that are useful, and hold what their keys say once the latest step has run."""
        return self.useful(blocks)


class Window(HitPolicy):
    """A sliding window, or the state of DeepSeek V4's compressor: a hit needs the blocks just before it."""

    is_chain = False

    def useful(self, blocks: range) -> Sequence[int]:
        period = self.alignment // self.group.block_size
        # A hit may end two tokens before its boundary: see `Admission.loadable`.
        skipped = self.group.needed_blocks(self.alignment - 2).start
        boundaries = range(blocks.start - blocks.start % period, blocks.stop, period)
        windows = (range(max(first + skipped, blocks.start), min(first + period, blocks.stop)) for first in boundaries)
        return [position for window in windows for position in window] if skipped else blocks

    def savable(self, blocks: range, progress: Progress, length: int) -> Sequence[int]:
        # A load writes only the window, whatever vLLM has allocated before it.
        return self.useful(range(max(blocks.start, self.group.needed_blocks(progress.start).start), blocks.stop))


class Tail(HitPolicy):
    """DFlash's window. The draft reads only near the end of the whole request, and vLLM backs no other blocks."""

    is_chain = False

    def needed(self, local: int, tokens: int, length: int) -> range:
        blocks = super().needed(local, tokens, length)
        return range(max(blocks.start, self.group.needed_blocks(length - 1).start), blocks.stop)

    def savable(self, blocks: range, progress: Progress, length: int) -> Sequence[int]:
        # vLLM may have allocated earlier blocks for a load, which left them unwritten.
        return range(max(blocks.start, self.group.needed_blocks(progress.prefill - 1).start), blocks.stop)


@dataclass(frozen=True)
class Snapshot(HitPolicy):
    """Recurrent state. A hit needs the state at exactly its last token, so one block.

    A block holds the state at its end only if a step has paused there, or vLLM has put it there. A prefill that runs
    through a block leaves in it whatever state it held before.
    """

    has_drafts: bool = False
    is_pipelined: bool = False

    is_chain = False

    def can_resume(self, tokens: int) -> bool:
        return tokens % self.group.block_size == 0

    def savable(self, blocks: range, progress: Progress, length: int) -> Sequence[int]:
        size = self.group.block_size
        ends = {progress.start, progress.stop}
        if self.has_drafts:
            ends = {end for end in ends if end <= progress.prefill}
            # When accepted tokens cross a boundary, the model runner copies the state there into the block. Only the
            # request's next step is sure to follow that copy, and on earlier pipeline stages not even that.
            crossed = (length - 1) // size * size
            if crossed > progress.prefill and not (progress.has_ended or self.is_pipelined):
                ends.add(crossed)
        ends.update(end for end in progress.checkpoints if end < progress.prefill)
        return sorted(end // size - 1 for end in ends if end % size == 0 and end // size - 1 in blocks)


class Ring(HitPolicy):
    """The tokens of a compressed cache's unfinished row. At a boundary there are none, so nothing is stored."""

    is_chain = False

    def can_resume(self, tokens: int) -> bool:
        return tokens % self.alignment == 0

    def needed(self, local: int, tokens: int, length: int) -> range:
        return range(0)

    def useful(self, blocks: range) -> Sequence[int]:
        return ()


class ReplayedWindow(Ring):
    """A window under bounded replay. A prefill leaves most of it unwritten, and vLLM rebuilds it after any hit."""
