"""Works out a worker's `Layout` from the pointers, shapes and strides of its cache tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from vllm_ascend_kv.memory.layout import Axis, CacheGroup, Layer, Layout, TensorView, TokenShard, Unsupported
from vllm_ascend_kv.memory.plan import ALIGNMENT, Region, merged_regions

if TYPE_CHECKING:
    import torch
    from torch import Tensor

NZ_TILE_ELEMENTS = 16
NZ_INT8_TILE_ELEMENTS = 32


class Projection(NamedTuple):
    """Consecutive channels of a convolution state, such as those of Q, which TP splits apart from the others."""

    channels: int  # On this rank.
    is_shared: bool = False  # Every rank holds the same ones.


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
    token_shard: TokenShard = TokenShard()  # noqa: RUF009 (it is frozen)
    has_unsharded_tensors: bool = False  # Those of its tensors that have room for every token hold every token.
    projections: tuple[Projection, ...] = ()  # Of a convolution state, which a state of whole heads follows.
    channels_first: bool = False  # That convolution state is [blocks, channels, rows].
    history: int | None = None  # Its rows that hold earlier tokens, if known. Any further ones are for drafts.
    quantised_from: "torch.dtype | None" = None  # This worker can turn KV of that dtype into its int8.
    is_draft: bool = False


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
        if name in specs:
            try:
                layer = _layer(name, tensors_of(cache), specs[name], groups[specs[name].group], num_blocks)
            except Unsupported as error:
                raise Unsupported(f"the KV cache of {name} is not supported: {error}") from None
            layers.setdefault((layer.group, layer.views), layer)
    if missing := specs.keys() - caches.keys():
        raise Unsupported(f"vLLM registered no KV cache for {min(missing)}")
    return Layout(num_blocks, tuple(groups), tuple(layers.values()))


def _layer(name: str, tensors: list["Tensor"], spec: LayerSpec, group: CacheGroup, num_blocks: int) -> Layer:
    # Ascend's kernels reorder quantised layers, scales and all, in ways that no stride shows.
    quantised = any(tensor.element_size() == 1 for tensor in tensors)
    views = tuple(_view(tensor, spec, group, num_blocks, quantised) for tensor in tensors)
    segments: Iterable[TensorView] = ()
    if spec.projections:
        segments = _state_segments(tensors, views, spec)
    elif spec.quantised_from:
        segments = (_nz_segment(tensor, view, spec) for tensor, view in zip(tensors, views, strict=True))
    distinct = tuple(view for view in views if not any(_lies_within(view, other) for other in views))
    return Layer(name, spec.group, spec.shard, spec.shards, distinct, tuple(segments), spec.is_draft)


def _axes(tensor: "Tensor") -> list[Axis]:
    item = tensor.element_size()
    return [Axis(size, stride * item) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _encoding(dtype: "torch.dtype | None", variant: str = "") -> str:
    return f"{str(dtype).removeprefix('torch.')} {variant}".strip()


def _view(tensor: "Tensor", spec: LayerSpec, group: CacheGroup, num_blocks: int, quantised: bool) -> TensorView:
    item, encoding = tensor.element_size(), _encoding(tensor.dtype, spec.variant)
    blocks, *axes = _axes(tensor)
    found = None if group.recurrent else _rows_and_heads(axes, spec)
    shard = spec.token_shard
    if found and spec.has_unsharded_tensors and blocks.count * found[0].count >= num_blocks * group.block_size:
        shard = TokenShard()
    held = group.block_size // shard.count
    if found and quantised and blocks.count * found[0].count * spec.tokens_per_row < num_blocks * held:
        found = None  # Too few rows to be tokens: they hold scales that a kernel block's tokens share.
    if found:
        tokens = found[0].count * spec.tokens_per_row
    elif group.recurrent:
        tokens = held
    elif quantised and not spec.has_unsharded_tensors:  # Without rows, a replicated tensor looks like a shard.
        tokens = held // max(1, blocks.count // num_blocks)
    else:
        raise Unsupported(f"shape {tuple(tensor.shape)} has no axis for {spec.heads} heads beside one for tokens")
    if not tokens or held % tokens or blocks.count * tokens < num_blocks * held:
        raise Unsupported(f"shape {tuple(tensor.shape)} does not hold {num_blocks} blocks of {held} tokens")
    if held % shard.interleave:
        raise Unsupported(f"--cp-kv-cache-interleave-size {shard.interleave} does not divide blocks of {held} tokens")
    # vllm-ascend deals a compressed cache to the ranks in whole kernel blocks. Any other order would be a guess.
    if spec.tokens_per_row > 1 and shard.count > 1 and shard.interleave % tokens:
        raise Unsupported(f"it is compressed, so --cp-kv-cache-interleave-size must be a multiple of {tokens}")

    if not found or quantised:
        in_memory_order = sorted(axes, key=lambda axis: -axis.stride)
        encoding += f" block {[axis.count for axis in in_memory_order if axis.count > 1]}"
        whole = _dense_bytes(in_memory_order, item)
        return TensorView(tensor.data_ptr(), encoding, blocks.stride, tokens, Axis(), Axis(), Axis(), whole, shard)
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
    return TensorView(tensor.data_ptr(), encoding, blocks.stride, tokens, rows, heads, tiles, width, shard)


def _state_segments(tensors: list["Tensor"], views: tuple[TensorView, ...], spec: LayerSpec) -> Iterator[TensorView]:
    """Each projection of the convolution state, with its channels as heads, and then the other state's heads.

    A projection that all ranks share is one head, under any TP.
    """
    convolution, state = tensors
    _, rows, channels = _axes(convolution)
    if spec.channels_first:
        rows, channels = channels, rows
    rows = Axis(spec.history or rows.count, rows.stride)
    first = 0
    for count, is_shared in spec.projections:
        own = Axis(count, channels.stride)
        yield replace(
            views[0],
            address=views[0].address + first * channels.stride,
            encoding=_encoding(convolution.dtype, spec.variant),
            rows=rows,
            heads=Axis() if is_shared else own,
            tiles=own if is_shared else Axis(),
            width=convolution.element_size(),
            copies=spec.shards if is_shared else 1,
        )
        first += count
    _, heads, *head = _axes(state)
    encoding = _encoding(state.dtype, spec.variant)
    yield replace(views[1], encoding=encoding, heads=heads, width=_dense_bytes(head, state.element_size()))


def _nz_segment(tensor: "Tensor", view: TensorView, spec: LayerSpec) -> TensorView:
    """A quantised decoder's tensor. Whatever its shape says, a kernel block is [heads, dim / tile, tokens, tile]."""
    assert spec.quantised_from
    item = tensor.element_size()
    elements = NZ_INT8_TILE_ELEMENTS if item == 1 else NZ_TILE_ELEMENTS
    tile = elements * item
    tiles, rest = divmod(view.width, spec.heads * view.tokens * tile)
    if rest:
        raise Unsupported(f"the heads of shape {tuple(tensor.shape)} are no multiple of {elements} wide")
    return replace(
        view,
        encoding=_encoding(spec.quantised_from),
        rows=Axis(view.tokens, tile),
        heads=Axis(spec.heads, tiles * view.tokens * tile),
        tiles=Axis(tiles, view.tokens * tile),
        width=elements * spec.quantised_from.itemsize,
    )


def _lies_within(view: TensorView, other: TensorView) -> bool:
    """Whether each block of `view` is part of a block of `other`. Moving both would write those bytes twice."""
    alike = view.is_whole_blocks and other.is_whole_blocks and view.block_stride == other.block_stride
    return alike and view.width < other.width and 0 <= view.address - other.address <= other.width - view.width


def _rows_and_heads(axes: list[Axis], spec: LayerSpec) -> tuple[Axis, Axis] | None:
    """Which of a block's axes count tokens and heads, or None if its shape does not show it."""
    if len(axes) == 2 and spec.heads == 1:
        return axes[0], Axis()
    if len(axes) > 3 and axes[1].count == spec.heads == 1:  # Such as MXFP4's scales, which come in pairs.
        return axes[0], axes[1]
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
