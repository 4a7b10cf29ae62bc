from vllm_ascend_kv.memory.layout import Axis, CacheGroup, Layer, Layout, TensorView
from vllm_ascend_kv.memory.plan import Plan, Region
from vllm_ascend_kv.transport.backends.datadist_pages import (
    MAX_TENSORS,
    PagedCache,
    PageMap,
    by_page,
    is_paged,
    paged_caches,
    pulls_for,
)

MIB2, PAGE, BLOCKS = 2 << 20, 1024, 16
STAGING = Region(1 << 40, MIB2)


def caches_for(*layers):
    """Each layer is a list of (address, page size)."""
    views = [
        tuple(TensorView(at, "int8", page, 16, Axis(), Axis(), Axis(), 64) for at, page in layer) for layer in layers
    ]
    layout = Layout(BLOCKS, (CacheGroup(16),), tuple(Layer(str(n), 0, 0, 1, some) for n, some in enumerate(views)))
    return paged_caches(layout, [Region(MIB2, 1000 * MIB2)], STAGING)


def test_tensors_are_grouped_by_page_size_in_the_order_of_the_layers():
    _, nope, rope = caches_for([(4 * MIB2, PAGE), (3 * MIB2, 128)], [(2 * MIB2, PAGE), (MIB2, 128)])
    assert nope == PagedCache(PAGE, BLOCKS, (4 * MIB2, 2 * MIB2))
    assert rope == PagedCache(128, BLOCKS, (3 * MIB2, MIB2))


def test_shared_overlapping_unaligned_and_outlying_views_are_left_to_staging():
    first = [(MIB2, MIB2), (MIB2 + 64, MIB2)]
    _, only = caches_for(first, first, [(2 * MIB2, PAGE)], [(100 * MIB2 + 64, PAGE)], [(1000 * MIB2, MIB2)])
    assert only.addresses == (MIB2,)


def test_tensors_beyond_the_limit_are_left_to_staging():
    caches = caches_for(*([(n * MIB2, PAGE)] for n in range(1, 300)))
    assert sum(len(cache.addresses) for cache in caches) == MAX_TENSORS


def test_only_whole_pages_of_one_size_are_pulled_directly():
    ours = PageMap(caches_for([(MIB2, PAGE), (2 * MIB2, 2 * PAGE)]))
    runs = {
        (MIB2 + PAGE, MIB2, 3 * PAGE): True,
        (MIB2 + 64, MIB2, PAGE): False,
        (MIB2, MIB2, PAGE // 2): False,
        (MIB2, 2 * MIB2, 2 * PAGE): False,
        (MIB2 + 15 * PAGE, MIB2, 2 * PAGE): False,
        (MIB2 - PAGE, MIB2, PAGE): False,
    }
    assert is_paged(Plan.of(*zip(*runs, strict=True)), ours, ours).tolist() == list(runs.values())


def test_consecutive_layers_with_the_same_blocks_are_one_pull():
    theirs = PageMap(caches_for(*([(n * MIB2, PAGE)] for n in (9, 1, 5, 7, 3))))
    ours = PageMap(caches_for(*([(n * MIB2, PAGE)] for n in (1, 2, 3, 4))))
    plan = Plan.of([n * MIB2 + PAGE for n in (1, 5, 3)], [n * MIB2 + 4 * PAGE for n in (1, 2, 4)], [2 * PAGE] * 3)
    assert pulls_for(by_page(plan, ours), theirs, ours) == [
        (1, 1, [1, 2], [4, 5], 1, 0, 2),
        (1, 1, [1, 2], [4, 5], 4, 3, 1),
    ]
