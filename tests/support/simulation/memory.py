"""A modelled KV cache behind a real layout. Each byte is a Python value that names what it holds."""

import functools
import itertools
from typing import NamedTuple

from vllm_ascend_kv.memory.layout import Axis, CacheGroup, Layer, Layout, TensorView

LAYERS = ("layer.0", "layer.1")
HEADS = 2
NUM_BLOCKS = 48
JUNK = "junk"


class Shape(NamedTuple):
    """How a simulated engine divides its KV among ranks and blocks."""

    tp: int = 1
    pp: int = 1
    block_size: int = 4
    head_major: bool = False


@functools.cache
def layouts_of(shape):
    """One for each rank. With more ranks than heads, several hold the same head."""
    shards, size = min(shape.tp, HEADS), shape.block_size
    heads = HEADS // shards
    axes = (Axis(size, 1), Axis(heads, size)) if shape.head_major else (Axis(size, heads), Axis(heads, 1))

    def layer(position, name, rank):
        view = TensorView(position * NUM_BLOCKS * size * heads, "float16", size * heads, size, *axes, Axis(), 1)
        return Layer(name, 0, rank * shards // shape.tp, shards, (view,))

    stages = [LAYERS] if shape.pp == 1 else [(name,) for name in LAYERS]
    return [
        Layout(NUM_BLOCKS, (CacheGroup(size),), tuple(layer(*entry, rank) for entry in enumerate(names)))
        for names in stages
        for rank in range(shape.tp)
    ]


def cells_of(plans):
    """The (source, target) address of every byte."""
    cells = []
    for plan in plans:
        for indices in itertools.product(*(range(repeat.count) for repeat in plan.repeats)):
            by_source = sum(i * repeat.source_stride for i, repeat in zip(indices, plan.repeats, strict=True))
            by_target = sum(i * repeat.target_stride for i, repeat in zip(indices, plan.repeats, strict=True))
            for source, target, length in zip(
                *(c.tolist() for c in (plan.source, plan.target, plan.length)), strict=True
            ):
                cells += [(source + by_source + i, target + by_target + i) for i in range(length)]
    return cells


class Memory:
    """One worker's KV cache. Each cell says whose KV it holds, so a misplaced one shows."""

    def __init__(self, layout):
        self.layout = layout
        self._block_bytes = layout.layers[0].views[0].block_stride
        self.cells = [JUNK] * (len(layout.layers) * NUM_BLOCKS * self._block_bytes)

    def kv(self, prompt, layer, table, start, stop):
        """Where these tokens' KV belongs, and what it is."""
        (view,) = layer.views
        for token in range(start, stop):
            position, row = divmod(token, view.tokens)
            address = view.address + table[position] * view.block_stride + row * view.rows.stride
            for head in range(view.heads.count):
                yield address + head * view.heads.stride, (prompt, layer.name, token, layer.shard + head)

    def block_of(self, address):
        return address // self._block_bytes % NUM_BLOCKS

    def overwrite(self, blocks):
        for layer, block in itertools.product(self.layout.layers, blocks):
            start = layer.views[0].address + block * self._block_bytes
            self.cells[start : start + self._block_bytes] = [JUNK] * self._block_bytes
