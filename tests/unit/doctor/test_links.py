import pytest

from vllm_ascend_kv.doctor.links import check_links
from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.transport.hixl import Chip, Releases

CONTAINER = Releases((9, 1, 0), (25, 5, 0), (0, 3, 11))
OLD_DRIVER = CONTAINER._replace(driver=(25, 2, 0))
NEW_MODE = {"ASCEND_LOCAL_COMM_RES": '{"version":"1.3"}'}


def finding(topic, variables, chip=Chip.A2, releases=CONTAINER, pool=None):
    given = dict(variables)
    *_, last = (each for each in check_links(given, chip, releases, pool) if each.topic == topic)
    assert given == variables
    assert last.remedy or last.status in ("ok", "note")
    return last.status, f"{last.summary} {last.remedy}"


@pytest.mark.parametrize(
    ("variables", "releases", "status", "text"),
    [
        ({}, CONTAINER, "ok", "mode hixl_cs"),
        ({}, OLD_DRIVER, "warning", "hixl_cs needs CANN 9.1 and driver 25.5"),
        ({"ASCEND_LOCAL_COMM_RES": ""}, CONTAINER, "warning", "unset ASCEND_LOCAL_COMM_RES"),
        (NEW_MODE, OLD_DRIVER, "warning", "which were not found"),
        (NEW_MODE | {"ASCEND_BUFFER_POOL": "4:8"}, CONTAINER, "problem", "ASCEND_BUFFER_POOL"),
        ({"ASCEND_LOCAL_COMM_RES": "1.3"}, CONTAINER, "problem", "JSON object"),
    ],
)
def test_the_link_mode_is_reported(variables, releases, status, text):
    found, words = finding("link mode", variables, releases=releases)
    assert (found, text in words) == (status, True), words


def test_a_timeout_below_the_cards_retries_is_a_warning():
    short = {"ASCEND_TRANSFER_TIMEOUT": "10000"}
    cases = {}, short, short | {"HCCL_RDMA_TIMEOUT": "17"}, {"HCCL_RDMA_TIMEOUT": "soon"}
    assert [finding("link timeout", each)[0] for each in cases] == ["ok", "warning", "ok", "problem"]


@pytest.mark.parametrize(
    ("chip", "variables", "works", "text"),
    [
        (Chip.A2, {}, False, "HCCL_INTRA_ROCE_ENABLE=1"),
        (Chip.A2, {"HCCL_INTRA_ROCE_ENABLE": "1"}, True, "RoCE"),
        (Chip.A3, {}, False, "ASCEND_ENABLE_USE_FABRIC_MEM=1"),
        (Chip.A3, {"ASCEND_ENABLE_USE_FABRIC_MEM": "1"}, True, "fabric memory, with a transfer engine of its own"),
        (Chip.A5, {}, True, "A5"),
    ],
)
def test_a_missing_setting_is_a_problem_only_with_a_pool(chip, variables, works, text):
    for pool, otherwise in ((PoolSettings("127.0.0.1:1"), "problem"), (None, "note")):
        status, words = finding("pool", variables, chip, pool=pool)
        assert (status, text in words) == ("ok" if works else otherwise, True), words
