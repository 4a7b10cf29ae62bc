import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_ascend_kv.memory.cutting import cut, joined
from vllm_ascend_kv.memory.plan import Plan, Repeat


@st.composite
def plans(draw):
    strides = st.integers(-50, 50)
    repeats = tuple(draw(st.lists(st.builds(Repeat, st.integers(0, 3), strides, strides), max_size=3)))
    lengths = st.just(draw(st.integers(0, 9))) if repeats else st.integers(0, 40)
    entries = draw(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999), lengths), max_size=5))
    return Plan(*np.array(entries, np.int64).reshape(-1, 3).T, repeats)


def byte_moves(plans):
    return [
        (
            source
            + offset
            + sum(step * repeat.source_stride for step, repeat in zip(steps, plan.repeats, strict=True)),
            target
            + offset
            + sum(step * repeat.target_stride for step, repeat in zip(steps, plan.repeats, strict=True)),
        )
        for plan in plans
        for source, target, length in zip(plan.source.tolist(), plan.target.tolist(), plan.length, strict=True)
        for steps in itertools.product(*(range(repeat.count) for repeat in plan.repeats))
        for offset in range(length)
    ]


@settings(deadline=None, derandomize=True, max_examples=100)
@given(st.lists(plans(), max_size=4), st.integers(1, 100), st.integers(1, 6))
def test_pieces_keep_to_their_limits_and_move_every_byte_once(given_plans, max_bytes, max_entries):
    pieces = [piece for plan in joined(given_plans) for piece in cut(plan, max_bytes, max_entries)]
    assert all(0 < piece.nbytes <= max_bytes and len(piece) <= max_entries for piece in pieces)
    assert sorted(byte_moves(pieces)) == sorted(byte_moves(given_plans))
