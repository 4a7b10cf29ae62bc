"""The corners of an NPU's settings. The documented set-ups run in tests/integration/connectors/store/."""

import json

import pytest

from vllm_ascend_kv.options.mooncake_json import PoolSettings
from vllm_ascend_kv.options.parsing import OptionError, Size
from vllm_ascend_kv.store.pool import ascend
from vllm_ascend_kv.store.pool.ascend import FABRIC, RESOURCES, SSD_BUFFER, PoolAccess, PoolLink
from vllm_ascend_kv.transport.hixl import Chip, Releases

RECENT = Releases((9, 1, 0), (25, 5, 0), (0, 3, 13))
SSD = {"enable_ssd_offload": True, "global_segment_size": Size(1 << 30)}
PORT = "comm_resource_config.listen_port"


def access(variables, releases=RECENT, **settings):
    environment = dict(variables)
    ascend.set_pool_defaults(environment, Chip.A3, releases)
    return ascend.pool_access(environment, Chip.A3, releases, PoolSettings(**settings))


def protocols(value):
    return {RESOURCES: json.dumps({"comm_resource_config": {"protocol_desc": value}})}


def test_what_works():
    assert access(protocols("roce:device")) == PoolAccess(PoolLink.ROCE, own_engine=False)
    assert access(protocols("roce:device"), metadata_server="etcd://host:1").own_engine
    assert access({FABRIC: "1", SSD_BUFFER: str(2 << 30)}, **SSD).link is PoolLink.FABRIC
    assert access({FABRIC: "1", "ASCEND_BUFFER_POOL": "0:0"}, Releases()).link is PoolLink.FABRIC


@pytest.mark.parametrize(
    ("variables", "arguments", "text"),
    [
        (protocols(["hccs:device", "roce:device"]), {}, "cannot reach"),
        (protocols(7), {}, "cannot reach"),
        ({"HCCL_INTRA_ROCE_ENABLE": "0"}, {}, "cannot reach"),
        ({RESOURCES: '{"comm_resource_config.protocol_desc": "roce:device", "store": {}}'}, {}, "cannot reach"),
        ({RESOURCES: "{'a': 1}"}, {}, "must be JSON objects"),
        ({RESOURCES: '{"store": 1}', FABRIC: "1"}, {}, "must be JSON objects"),
        ({"ASCEND_BUFFER_POOL": "4:8", "ASCEND_LOCAL_COMM_RES": '{"version":"1.3"}'}, {}, "only in HIXL's link mode"),
        ({FABRIC: "1"}, {"releases": RECENT._replace(cann=(8, 5, 0))}, "needs CANN 9.0, not 8.5.0"),
        ({FABRIC: "1"}, {"releases": RECENT._replace(driver=(25, 2))}, "needs driver 25.5"),
        ({FABRIC: "1"}, SSD, f"set {SSD_BUFFER}=1073741824"),
        ({FABRIC: "1", SSD_BUFFER: "1GB"}, SSD, f"set {SSD_BUFFER}=1073741824"),
    ],
)
def test_what_cannot_work_is_named(variables, arguments, text):
    with pytest.raises(OptionError, match=text):
        access(variables, **arguments)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {PORT: "26666"}),
        ({"store": {"a": 1}}, {"store": {"a": 1, PORT: "26666"}, PORT: "26666"}),
        ({PORT: 1}, {PORT: 1}),
        ({"comm_resource_config": {"listen_port": 1}}, {"comm_resource_config": {"listen_port": 1}}),
    ],
)
def test_a_lender_takes_another_port_unless_one_is_chosen(given, expected):
    environment = {RESOURCES: json.dumps(given)}
    ascend.leave_the_engines_port(environment)
    assert json.loads(environment[RESOURCES]) == expected
