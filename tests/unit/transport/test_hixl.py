import msgspec
import pytest

from vllm_ascend_kv.control.channel import Peer
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.transport import hixl
from vllm_ascend_kv.transport.hixl import Chip, LinkMode, Releases
from vllm_ascend_kv.transport.messages import Endpoint

MODE, RESOURCES, FABRIC = "ASCEND_LOCAL_COMM_RES", "ASCEND_GLOBAL_RESOURCE_CONFIG", "ASCEND_ENABLE_USE_FABRIC_MEM"
CONTAINER = Releases((9, 1, 0), (25, 5, 0), (0, 3, 11))
NEWEST = Releases((9, 2, 1), (26, 0, 0), (0, 3, 13))


@pytest.mark.parametrize(
    ("name", "chip"),
    [("Ascend910B3", Chip.A2), ("Ascend910_9392", Chip.A3), ("Ascend950PR_9589", Chip.A5), ("Other", Chip.A2)],
)
def test_the_chip_follows_from_the_devices_name(name, chip):
    assert hixl.chip_of(name) is chip


@pytest.mark.parametrize(
    ("environment", "chip", "releases", "mode"),
    [
        ({}, Chip.A2, CONTAINER, LinkMode.COMM),
        ({}, Chip.A2, NEWEST, LinkMode.HIXL_CS),
        ({MODE: ""}, Chip.A2, NEWEST, LinkMode.COMM),
        ({MODE: '{"version": "1.3", "endpoint_list": []}'}, Chip.A3, CONTAINER, LinkMode.HIXL_CS),
        ({RESOURCES: '{"comm_resource_config.protocol_desc": ["roce:device"]}'}, Chip.A2, CONTAINER, LinkMode.HIXL_CS),
        ({RESOURCES: '{"comm_resource_config": {"protocol_desc": ["x"]}}'}, Chip.A2, CONTAINER, LinkMode.HIXL_CS),
        ({RESOURCES: '{"comm_resource_config.protocol_desc": []}'}, Chip.A2, CONTAINER, LinkMode.COMM),
        ({MODE: '{"version": "1.2"}'}, Chip.A5, NEWEST, LinkMode.COMM),
        ({MODE: ""}, Chip.A5, NEWEST, LinkMode.HIXL_CS),
        ({MODE: ""}, Chip.A5, CONTAINER, LinkMode.COMM),
    ],
)
def test_the_first_rule_that_matches_gives_the_mode(environment, chip, releases, mode):
    assert hixl.link_mode(environment, chip, releases) is mode


def test_only_the_pools_own_engine_uses_fabric_memory():
    environment = {FABRIC: "1", MODE: hixl.HIXL_CS_SETTING}
    assert hixl.link_mode(environment, Chip.A3, NEWEST, of_pool=True) is LinkMode.FABRIC
    assert hixl.link_mode(environment, Chip.A3, NEWEST) is LinkMode.HIXL_CS


@pytest.mark.parametrize(
    ("given", "releases", "chip", "result"),
    [
        ({}, CONTAINER, Chip.A2, hixl.HIXL_CS_SETTING),
        ({}, NEWEST._replace(driver=(25, 3, 1)), Chip.A2, ""),
        ({}, NEWEST._replace(cann=(9, 0, 0)), Chip.A3, ""),
        ({}, Releases(), Chip.A2, ""),
        ({}, Releases(), Chip.A5, hixl.HIXL_CS_SETTING),
        ({MODE: ""}, NEWEST, Chip.A2, ""),
        ({"ASCEND_BUFFER_POOL": "4:8"}, NEWEST, Chip.A2, ""),
        ({MODE: '{"version":"1.2"}'}, NEWEST, Chip.A2, '{"version":"1.2"}'),
    ],
)
def test_the_default_needs_cann_and_the_driver_and_yields_to_the_operator(given, releases, chip, result):
    environment = dict(given)
    hixl.set_default_mode(environment, releases, chip)
    assert environment[MODE] == result


@pytest.mark.parametrize("name", [MODE, RESOURCES])
@pytest.mark.parametrize("text", ["1.3", "{version: 1.3}"])
def test_malformed_json_is_named(name, text):
    with pytest.raises(OptionError, match=f"{name} must be empty or a JSON object"):
        hixl.link_mode({name: text}, Chip.A2, CONTAINER)


def test_the_cards_timeout_counts_the_first_try_and_ignores_the_transfers():
    assert hixl.card_timeout_ms({"ASCEND_TRANSFER_TIMEOUT": "5"}) == 37_360
    assert hixl.card_timeout_ms({"HCCL_RDMA_RETRY_CNT": "1"}) == 11_590
    assert hixl.transfer_timeout_ms({"ASCEND_TRANSFER_TIMEOUT": ""}) == 37_360


@pytest.mark.parametrize(
    ("name", "text"), [("HCCL_RDMA_TIMEOUT", "0"), ("HCCL_RDMA_RETRY_CNT", "8"), ("ASCEND_TRANSFER_TIMEOUT", "5s")]
)
def test_a_bad_timeout_is_named(name, text):
    with pytest.raises(OptionError, match=f"{name} must be a whole number"):
        hixl.transfer_timeout_ms({name: text})


def test_an_endpoint_travels_to_and_from_a_release_without_link_modes():
    fields = [(field.name, field.type) for field in msgspec.structs.fields(Endpoint) if field.name != "link_mode"]
    released = msgspec.defstruct("Endpoint", fields)
    ours = Endpoint("mooncake", Peer("127.0.0.1:1", "boot"), "127.0.0.1:2", 4096, b"", "hixl_cs")
    theirs = msgspec.msgpack.decode(msgspec.msgpack.encode(ours), type=released)
    returned = msgspec.msgpack.decode(msgspec.msgpack.encode(theirs), type=Endpoint)
    assert returned == msgspec.structs.replace(ours, link_mode="")


@pytest.mark.parametrize(
    ("given", "releases", "is_kept"),
    [({}, CONTAINER, False), ({MODE: ""}, CONTAINER, True), ({}, NEWEST._replace(cann=(9, 0, 0)), True)],
)
def test_relay_buffers_are_dropped_only_where_they_alone_would_decide_the_mode(given, releases, is_kept):
    with_relay, without = given | {"ASCEND_BUFFER_POOL": "4:8"}, dict(given)
    for environment in (with_relay, without):
        hixl.drop_relay_buffers(environment, releases)
        hixl.set_default_mode(environment, releases, Chip.A2)
    assert with_relay[MODE] == without[MODE] and ("ASCEND_BUFFER_POOL" in with_relay) == is_kept
