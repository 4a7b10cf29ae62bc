"""Where a lender offloads, and within which quotas."""

from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.store.pool.ssd import OffloadFolder, set_quotas


def quotas(given, **sizes):
    environment = {f"MOONCAKE_OFFLOAD_{name}": value for name, value in given.items()}
    set_quotas(environment, PoolSettings(**sizes))
    return {name.removeprefix("MOONCAKE_OFFLOAD_"): value for name, value in environment.items()}


def test_lenders_of_one_rank_get_a_folder_each_and_a_later_one_gets_the_first_back(tmp_path):
    (tmp_path / "disk").mkdir()
    (link := tmp_path / "link").symlink_to("disk")
    first, second = OffloadFolder(link, 2), OffloadFolder(link, 2)
    first.release()
    third = OffloadFolder(link, 2)
    assert [each.path for each in (first, second, third)] == [tmp_path / f"disk/rank_{n}" for n in (2, 3, 2)]
    second.release()
    third.release()


def test_the_operators_variables_yield_only_to_a_size():
    given = {"BUCKET_MAX_TOTAL_SIZE": "5", "BUCKET_EVICTION_POLICY": "lru"}
    assert given.items() <= quotas(given).items()
    sized = quotas(given, ssd_offload_size=1 << 32)
    assert (sized["BUCKET_MAX_TOTAL_SIZE"], sized["BUCKET_EVICTION_POLICY"]) == (str(1 << 32), "lru")
