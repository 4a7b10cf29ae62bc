from functools import reduce

import pytest

from vllm_ascend_kv.options.connectors import HandoffOptions, StoreOptions, parse_options
from vllm_ascend_kv.options.parsing import OptionError, Size, log_once


def parse(**given):
    return parse_options(HandoffOptions, given)


def test_numbers_and_booleans_may_be_strings():
    options = parse(verify="True", lease_seconds="2.5", staging_size="16 MiB", ports="28000 - 28003")
    assert (options.verify, options.lease_seconds, options.staging_size) == (True, 2.5, 16 << 20)
    assert options.port_range() == range(28000, 28004)


@pytest.mark.parametrize(
    ("text", "size"), [(4096, 4096), ("4096", 4096), ("1GB", 1 << 30), ("1 GiB", 1 << 30), ("1.5k", 1536)]
)
def test_sizes(text, size):
    assert Size.parse(text) == size


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"verfy": True}, "unknown option 'verfy'; the nearest valid one is 'verify'"),
        ({"transport": "moncake"}, "'transport' cannot be 'moncake': the nearest valid one is 'mooncake'"),
        ({"verify": "perhaps"}, "'verify' cannot be 'perhaps'"),
        ({"lease_seconds": 0}, "'lease_seconds' cannot be 0"),
        ({"lease_seconds": "nan"}, "'lease_seconds' cannot be 'nan'"),
        ({"staging_size": "lots"}, "'staging_size' cannot be 'lots'"),
        ({"staging_size": 10}, "'staging_size' must be at least 1MiB"),
        ({"staging_size": "9" * 400}, "'staging_size' cannot be '999"),
        ({"staging_size": int("9" * 400)}, "'staging_size' cannot be 999"),
        ({"weights_id": "a\ud800"}, "'weights_id' cannot be 'a\\ud800'"),
        ({"lease_seconds": "\ud800"}, "'lease_seconds' cannot be"),
        ({"metaservers": ["\ud800"]}, "'metaservers' cannot be"),
        ({"transport": reduce(lambda inner, _: [inner], range(10_000), [])}, "'transport' cannot be [[["),
        ({"kv_lease_duration": 120, "offer_seconds": 20}, "'kv_lease_duration' and 'offer_seconds' mean the same"),
        ({"local_decode_benchmark": True}, "use vLLM's DecodeBenchConnector"),
        ({"minimax_fp8_wire_pages": 64}, "Set it to 0"),
        ({"transfer_backend": "memfabric"}, "'transfer_backend' cannot be 'memfabric'"),
        ({"ports": "9-1"}, "'ports' must be a range"),
        ({"metaservers": "http://a"}, "'metaservers' cannot be 'http://a'"),
        ({"tls_config": {"ssl_enable": True}}, "'tls_config' is not supported: it would not be applied"),
        ({"tls_config": {"ssl_enable": False, "ssl_certfile": "a.pem"}}, "'tls_config' is not supported"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(OptionError) as error:
        parse(**given)
    assert message in str(error.value)


def test_old_options_are_logged_once(log):
    log_once.cache_clear()
    old = {
        "prefill": {"tp_size": 2},
        "decode": {"tp_size": 1},
        "qos_priority": 3,
        "tls_config": {"ssl_enable": "false"},
    }
    assert parse(**old) == parse(**old) == HandoffOptions()
    for name in old:
        assert sum(f"'{name}' is no longer needed" in message for message in set(log.messages)) == 1
    assert len({id(record) for record in log.records}) == len(old)


@pytest.mark.parametrize("variable", ["VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "VLLM_NIXL_ABORT_REQUEST_TIMEOUT"])
def test_old_timeout_variables_are_honoured(variable, monkeypatch):
    monkeypatch.setenv(variable, "480")
    assert (parse().offer_seconds, parse(offer_seconds=5).offer_seconds) == (480, 5)
    monkeypatch.setenv(variable, "300000")
    assert parse().offer_seconds == 86400
    monkeypatch.setenv(variable, "soon")
    assert parse(offer_seconds=5).offer_seconds == 5
    with pytest.raises(OptionError, match=variable):
        parse()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", ["load", "consumer_is_to_load"])
def test_an_option_and_its_old_name_must_agree(order, other):
    assert parse_options(StoreOptions, dict([(other, "false"), ("enable_lookup", False)][::order])).load is False
    with pytest.raises(OptionError, match="mean the same and disagree"):
        parse_options(StoreOptions, dict([(other, False), ("enable_lookup", True)][::order]))


def test_the_advertised_address_is_numeric_and_reachable():
    assert parse(host="localhost").address("") == "127.0.0.1"
    with pytest.raises(OptionError, match="VLLM_HOST_IP"):
        parse().address("0.0.0.0")
