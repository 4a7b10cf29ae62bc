"""A layout says where one worker's KV bytes are. `describing.py` makes it, and it travels to peers."""

from collections.abc import Sequence
from math import gcd
from typing import Annotated

import msgspec
from msgspec.structs import replace

from vllm_ascend_kv.memory.plan import Int64Array

NULL_BLOCK = 0  # vLLM's placeholder in a block table.
CACHE_LINE = 64

Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 30)]
Index = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
Stride = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
Address = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class Unsupported(ValueError):
    """This cache, or this pair of caches, cannot be moved without guessing."""


class Axis(msgspec.Struct, frozen=True, array_like=True):
    """One dimension of a tensor: `count` elements, `stride` bytes apart."""

    count: Count = 1
    stride: Stride = 0


class TokenShard(msgspec.Struct, frozen=True, array_like=True):
    """The tokens that a rank holds under context parallelism: `count` ranks take turns, `interleave` tokens each."""

    index: Index = 0
    count: Count = 1
    interleave: Count = 1

    def among(self, tokens: Int64Array) -> Int64Array:
        """Those of the tokens that this rank holds."""
        return tokens if self.count == 1 else tokens[tokens // self.interleave % self.count == self.index]

    def positions(self, tokens: Int64Array) -> Int64Array:
        """For each of this rank's tokens, how many of its tokens come before it."""
        if self.count == 1:
            return tokens
        return tokens // (self.interleave * self.count) * self.interleave + tokens % self.interleave

    def overlaps(self, other: "TokenShard") -> bool:
        """Whether both hold some token. Their turns meet if they do on a circle as long as both periods' divisor."""
        circle = gcd(self.count * self.interleave, other.count * other.interleave)
        ahead = (other.index * other.interleave - self.index * self.interleave) % circle
        return ahead < self.interleave or circle - ahead < other.interleave


class TensorView(msgspec.Struct, frozen=True, array_like=True):
    """Where one cache tensor's bytes lie: kernel blocks of rows by heads by tiles, each tile `width` contiguous bytes.

    A kernel block is the attention kernel's block; one of vLLM's blocks may span several. A row is normally one token.
    A block whose inner order is unknown is a single row, head and tile.
    """

    address: Address
    encoding: str  # Two views hold the same kind of bytes only if this is equal.
    block_stride: Stride
    tokens: Count  # In one kernel block.
    rows: Axis
    heads: Axis
    tiles: Axis
    width: Count
    token_shard: TokenShard = TokenShard()
    copies: Count = 1  # How many consecutive shards of its layer hold the same bytes here.

    @property
    def is_whole_blocks(self) -> bool:
        return self.rows == self.heads == self.tiles == Axis()


class CacheGroup(msgspec.Struct, frozen=True, array_like=True):
    """Layers that share a block table."""

    block_size: Count  # The tokens of one block id, on all context-parallel ranks together.
    reach: Index | None = None  # How many earlier tokens the next one can read; None for all.
    recurrent: bool = False  # One block holds the state after the latest token, or a ring of the latest tokens.
    row_tokens: Count = 1  # Of a compressed cache: tokens take room only in whole multiples of this.
    replayed: bool = False  # vLLM's prefix cache leaves this window out, so a load must bring all of it.
    is_exact: bool = False  # The kernels read no token beyond `reach`: see `loses_a_block_at`.

    def kernel_blocks(self, view: TensorView) -> int:
        """How many of the view's kernel blocks make one block."""
        return self.block_size // view.token_shard.count // view.tokens

    def needed_blocks(self, tokens: int) -> range:
        """The table positions that the token after the first `tokens` depends on."""
        tokens -= tokens % self.row_tokens
        if self.recurrent:
            reach = 1
        elif self.reach is None:
            reach = tokens
        else:
            reach = self.reach
        return range(max(0, tokens - reach) // self.block_size, -(-tokens // self.block_size))

    def loaded_blocks(self, table: Sequence[int], start: int, stop: int) -> list[int]:
        """Those of a table's blocks that a load of the tokens from `start` to `stop` writes."""
        first = 0 if self.replayed else start // self.block_size
        return [block for block in table[first : -(-stop // self.block_size)] if block != NULL_BLOCK]

    def loses_a_block_at(self, tokens: int) -> bool:
        """Whether, after a load of `tokens` tokens, the kernels would read a block that vLLM has not allocated.

        vllm-ascend's GQA kernels read one token more than vLLM's window. If the window starts a block, that token
        lies in the block before it.
        """
        starts_a_block = self.reach is not None and tokens > self.reach and (tokens - self.reach) % self.block_size == 0
        # A load that ends with a block is exempt: vLLM's own prefix hits end there, and lack that block too.
        return starts_a_block and tokens % self.block_size != 0 and not self.is_exact


class Layer(msgspec.Struct, frozen=True, array_like=True):
    """One layer's cache tensors on one rank.

    The layer's heads are cut into `shards` equal parts, and this rank holds part `shard`. Several ranks may hold the
    same one.

    `segments` are the same bytes as `views` that are whole blocks, cut finer for a peer that keeps them otherwise: a
    recurrent state by the parts that TP splits, or a quantised cache by the KV from which it can be made. The encoding
    and width of such a segment are those before quantising.
    """

    name: str
    group: Index
    shard: Index
    shards: Count
    views: tuple[TensorView, ...]
    segments: tuple[TensorView, ...] = ()
    is_draft: bool = False  # Its KV decides which tokens are proposed, and never which are accepted.


class Layout(msgspec.Struct, frozen=True):
    """Where all of one worker's KV lies."""

    num_blocks: Count
    groups: tuple[CacheGroup, ...]
    layers: tuple[Layer, ...]

    def __post_init__(self) -> None:
        for layer in self.layers:
            if layer.group >= len(self.groups) or layer.shard >= layer.shards:
                raise ValueError(f"{layer.name} names a group or shard that does not exist")
            for view in (*layer.views, *layer.segments):
                if layer.shards % view.copies or view.token_shard.index >= view.token_shard.count:
                    raise ValueError(f"a tensor of {layer.name} names a shard that does not exist")

    @property
    def block_bytes(self) -> int:
        """What a block of the largest group holds in all its layers, in whole cache lines."""
        totals = [0] * len(self.groups)
        for layer in self.layers:
            for view in layer.views:
                kernel_blocks = self.groups[layer.group].kernel_blocks(view)
                totals[layer.group] += (
                    kernel_blocks * view.rows.count * view.heads.count * view.tiles.count * view.width
                )
        return -(-max(totals) // CACHE_LINE) * CACHE_LINE


def views_like(layer: Layer, other: Layer) -> tuple[TensorView, ...]:
    """The layer's bytes, cut so that each view has its counterpart in `views_like(other, layer)`."""
    is_alike = layer.shards == other.shards and _encodings(layer) == _encodings(other)
    if is_alike or not (layer.segments or other.segments):
        return _unfused(layer.views, other.views)
    return _unfused(layer.segments or layer.views, other.segments or other.views)


def _encodings(layer: Layer) -> list[str]:
    return [view.encoding for view in layer.views]


def _unfused(views: tuple[TensorView, ...], others: tuple[TensorView, ...]) -> tuple[TensorView, ...]:
    """The views, cut in two if they fuse each token's MLA latent and RoPE parts and the others keep them apart."""
    is_plain_mla = all(view.heads.count == 1 and not view.is_whole_blocks for view in (*views, *others))
    if not (is_plain_mla and len(views) == 1 and len(others) == 2 and views[0].tiles.count == 1):
        return views
    fused = views[0]
    latent, rope = (view.tiles.count * view.width for view in others)
    if latent <= rope or latent + rope != fused.width:
        return views
    return replace(fused, width=latent), replace(fused, address=fused.address + latent, width=rope)
