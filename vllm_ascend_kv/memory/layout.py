"""A layout says where one worker's KV bytes are. It comes from pointers, shapes and strides, and travels to peers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec.structs import replace

from vllm_ascend_kv.memory.plan import ALIGNMENT, Region, merged_regions

if TYPE_CHECKING:
    from torch import Tensor

NULL_BLOCK = 0  # vLLM's placeholder in a block table.
CACHE_LINE = 64
NZ_TILE_ELEMENTS = 16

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

    @property
    def is_whole_blocks(self) -> bool:
        return self.rows == self.heads == self.tiles == Axis()


class CacheGroup(msgspec.Struct, frozen=True, array_like=True):
    """Layers that share a block table."""

    block_size: Count
    reach: Index | None = None  # How many earlier tokens the next one can read; None for all.
    recurrent: bool = False  # One block holds the state after the latest token.

    def needed_blocks(self, tokens: int) -> range:
        """The table positions that the token after the first `tokens` depends on."""
        if self.recurrent:
            reach = 1
        elif self.reach is None:
            reach = tokens
        else:
            reach = self.reach
        return range(max(0, tokens - reach) // self.block_size, -(-tokens // self.block_size))

    def loses_a_block_at(self, tokens: int) -> bool:
        """Whether, after a load of `tokens` tokens, the kernels would read a block that vLLM has not allocated.

        vllm-ascend's kernels read one token more than vLLM's window. If the window starts a block, that token lies in
        the block before it.
        """
        starts_a_block = self.reach is not None and tokens > self.reach and (tokens - self.reach) % self.block_size == 0
        # A load that ends with a block is exempt: vLLM's own prefix hits end there, and lack that block too.
        return starts_a_block and tokens % self.block_size != 0


class Layer(msgspec.Struct, frozen=True, array_like=True):
    """One layer's cache tensors on one rank.

    The layer's heads are cut into `shards` equal parts, and this rank holds part `shard`. Several ranks may hold the
    same one.
    """

    name: str
    group: Index
    shard: Index
    shards: Count
    views: tuple[TensorView, ...]


class Layout(msgspec.Struct, frozen=True):
    """Where all of one worker's KV lies."""

    num_blocks: Count
    groups: tuple[CacheGroup, ...]
    layers: tuple[Layer, ...]

    def __post_init__(self) -> None:
        for layer in self.layers:
            if layer.group >= len(self.groups) or layer.shard >= layer.shards:
                raise ValueError(f"{layer.name} names a group or shard that does not exist")

    @property
    def block_bytes(self) -> int:
        """What a block of the largest group holds in all its layers, in whole cache lines."""
        totals = [0] * len(self.groups)
        for layer in self.layers:
            for view in layer.views:
                kernel_blocks = self.groups[layer.group].block_size // view.tokens
                totals[layer.group] += (
                    kernel_blocks * view.rows.count * view.heads.count * view.tiles.count * view.width
                )
        return -(-max(totals) // CACHE_LINE) * CACHE_LINE


@dataclass(frozen=True)
class LayerSpec:
    """What a layer's tensors cannot tell about themselves."""

    group: int
    heads: int = 1  # On this rank.
    shard: int = 0
    shards: int = 1
    tokens_per_row: int = 1
    head_major: bool = False  # Decides between [blocks, tokens, heads, dim] and its transpose when both fit.
    nz: bool = False  # The bytes are [blocks, 1, dim / 16, tokens, 16], whatever the shape says.
    variant: str = ""  # Names anything else that changes the bytes behind the same shape.


def tensors_of(cache: "Tensor | Sequence[Tensor | None]") -> list["Tensor"]:
    """The non-empty tensors of one entry of `register_kv_caches`."""
    members = cache if isinstance(cache, tuple | list) else (cache,)
    return [tensor for tensor in members if tensor is not None and tensor.numel()]


def describe(
    caches: Mapping[str, "Tensor | Sequence[Tensor]"],
    specs: Mapping[str, LayerSpec],
    groups: Sequence[CacheGroup],
    num_blocks: int,
) -> Layout:
    """Describe the layers in `specs`. A layer that shares another's cache is left out."""
    layers: dict[tuple[int, tuple[TensorView, ...]], Layer] = {}
    for name, cache in caches.items():
        if name not in specs:
            continue
        spec, tensors = specs[name], tensors_of(cache)
        # Ascend's kernels reorder quantised layers, scales and all, in ways that no stride shows.
        quantised = any(tensor.element_size() == 1 for tensor in tensors)
        try:
            views = tuple(_view(tensor, spec, groups[spec.group], num_blocks, quantised) for tensor in tensors)
        except Unsupported as error:
            raise Unsupported(f"the KV cache of {name} is not supported: {error}") from None
        views = tuple(view for view in views if not any(_lies_within(view, other) for other in views))
        layers.setdefault((spec.group, views), Layer(name, spec.group, spec.shard, spec.shards, views))
    if missing := specs.keys() - caches.keys():
        raise Unsupported(f"vLLM registered no KV cache for {min(missing)}")
    return Layout(num_blocks, tuple(groups), tuple(layers.values()))


def _view(tensor: "Tensor", spec: LayerSpec, group: CacheGroup, num_blocks: int, quantised: bool) -> TensorView:
    item = tensor.element_size()
    blocks, *axes = (Axis(size, stride * item) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    encoding = f"{str(tensor.dtype).removeprefix('torch.')} {spec.variant}".strip()
    found = None if group.recurrent else _rows_and_heads(axes, spec)
    if found:
        tokens = found[0].count * spec.tokens_per_row
    elif group.recurrent:
        tokens = group.block_size
    elif quantised:
        tokens = group.block_size // max(1, blocks.count // num_blocks)
    else:
        raise Unsupported(f"shape {tuple(tensor.shape)} has no axis for {spec.heads} heads beside one for tokens")
    if not tokens or group.block_size % tokens or blocks.count * tokens < num_blocks * group.block_size:
        raise Unsupported(f"shape {tuple(tensor.shape)} does not hold {num_blocks} blocks of {group.block_size} tokens")

    if not found or quantised:
        in_memory_order = sorted(axes, key=lambda axis: -axis.stride)
        encoding += f" block {[axis.count for axis in in_memory_order if axis.count > 1]}"
        whole = _dense_bytes(in_memory_order, item)
        return TensorView(tensor.data_ptr(), encoding, blocks.stride, tokens, Axis(), Axis(), Axis(), whole)
    rows, heads = found
    tiles = Axis()
    width = _dense_bytes(axes[2:] or axes[1:], item)
    if spec.nz:
        tile = NZ_TILE_ELEMENTS * item
        if heads.count > 1 or width % tile or rows.stride != width:
            raise Unsupported(f"enable_kv_nz needs one dense head, in multiples of 16, not {tuple(tensor.shape)}")
        tiles = Axis(width // tile, rows.count * tile)
        rows = Axis(rows.count, tile)
        width = tile
    return TensorView(tensor.data_ptr(), encoding, blocks.stride, tokens, rows, heads, tiles, width)


def views_like(layer: Layer, other: Layer) -> tuple[TensorView, ...]:
    """The layer's views, cut in two if it fuses each token's MLA latent and RoPE parts and `other` keeps them apart."""
    views = (*layer.views, *other.views)
    is_plain_mla = all(view.heads.count == 1 and not view.is_whole_blocks for view in views)
    if not (is_plain_mla and len(layer.views) == 1 and len(other.views) == 2 and layer.views[0].tiles.count == 1):
        return layer.views
    fused = layer.views[0]
    latent, rope = (view.tiles.count * view.width for view in other.views)
    if latent <= rope or latent + rope != fused.width:
        return layer.views
    return replace(fused, width=latent), replace(fused, address=fused.address + latent, width=rope)


def _lies_within(view: TensorView, other: TensorView) -> bool:
    """Whether each block of `view` is part of a block of `other`. Moving both would write those bytes twice."""
    alike = view.is_whole_blocks and other.is_whole_blocks and view.block_stride == other.block_stride
    return alike and view.width < other.width and 0 <= view.address - other.address <= other.width - view.width


def _rows_and_heads(axes: list[Axis], spec: LayerSpec) -> tuple[Axis, Axis] | None:
    """Which of a block's axes count tokens and heads, or None if its shape does not show it."""
    if len(axes) == 2 and spec.heads == 1:
        return axes[0], Axis()
    if len(axes) != 3:
        return None
    orders = [(axes[0], axes[1]), (axes[1], axes[0])]
    if spec.head_major:
        orders.reverse()
    return next((order for order in orders if order[1].count == spec.heads), None)


def _dense_bytes(axes: list[Axis], item: int) -> int:
    for position, axis in enumerate(axes):
        if axis.count > 1 and axis.stride != item * prod(inner.count for inner in axes[position + 1 :]):
            raise Unsupported("its innermost dimensions are not contiguous")
    return item * prod(axis.count for axis in axes)


def regions_of(tensors: Iterable["Tensor"], on_device: bool) -> list[Region]:
    """One region for each allocation. It starts on a 2 MiB boundary if the allocation has one before its views."""
    extents: dict[int, tuple[int, int]] = {}
    for tensor in tensors:
        base, start = tensor.untyped_storage().data_ptr(), tensor.data_ptr()
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = start + (last + 1) * tensor.element_size()
        low, high = extents.get(base, (start, end))
        extents[base] = min(low, start), max(high, end)
    spans = ((max(base, low - low % ALIGNMENT), end) for base, (low, end) in extents.items())
    return merged_regions(Region(start, end - start, on_device) for start, end in spans)
