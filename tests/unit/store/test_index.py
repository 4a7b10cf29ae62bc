from hypothesis import given
from hypothesis import strategies as st

from vllm_ascend_kv.store.index import HostIndex
from vllm_ascend_kv.store.keys import BlockKey


def key(prefix):
    return BlockKey(0, bytes(prefix))


def hold_prefixes(index, prompt):
    entries = []
    for end in range(1, len(prompt) + 1):
        if (entry := index.hold(key(prompt[:end]), entries[-1] if entries else None)) is None:
            break
        entries.append(entry)
    return entries


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=6), st.sampled_from(["keep", "release", "clear"]))))
def test_slots_are_never_shared_or_lost_and_no_block_outlives_its_beginning(actions):
    index, kept = HostIndex(7), []
    for prompt, action in actions:
        kept.append(hold_prefixes(index, prompt))
        if action == "clear":
            index.clear()
        if action != "keep":
            index.release(kept.pop(0))
        live = {entry for entries in kept for entry in entries} | set(index._entries.values())
        assert len({entry.slot for entry in live}) == len(live) == len(index)
        assert all(len(each.digests) == 1 or index.get(key(each.digests[:-1])) for each in index._entries)
    for entries in kept:
        index.release(entries)
    assert index.num_held == 0
    assert len(hold_prefixes(index, [9] * 8)) == 7


def test_the_least_recently_used_prefix_goes_first():
    index = HostIndex(4)
    for prompt in ([1, 1], [2, 2], [1, 1], [3, 3]):
        index.release(hold_prefixes(index, prompt))
    assert [bool(index.get(key(prefix))) for prefix in ([1, 1], [2], [3, 3])] == [True, False, True]
