"""The store inside vllm-ascend."""

import pytest

from harness.serving.pool import PoolServers
from tests.support.ascend import device_faults
from tests.support.ascend.device_faults import faults
from tests.support.ascend.engines import assert_reuses, engine, host_store, serving

pytestmark = pytest.mark.both_vllms

NO_PREFIX_CACHE = "--no-enable-prefix-caching"  # A second request can then only hit in the store.


@pytest.fixture(scope="module")
def layerwise():
    config = host_store(use_layerwise=True)
    with engine("moe", config, NO_PREFIX_CACHE, *device_faults.FLAGS, env=device_faults.ENV) as server:
        yield server


def test_the_host_tier_layer_by_layer(layerwise):
    assert_reuses(layerwise)


def test_a_slow_device_is_waited_for(layerwise):
    assert_reuses(layerwise, lengths=[200], while_saving=faults(layerwise, "slow device"))


@pytest.mark.parametrize("names", [("slow device", "no events"), ("one wrong block",)], ids=" and ".join)
def test_wrong_kv_fails_the_comparison(layerwise, names):
    with pytest.raises(AssertionError, match=r"(tokens|log-probabilities) differ"):
        assert_reuses(layerwise, lengths=[200], while_saving=faults(layerwise, *names))


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "use_layerwise", "graphs"),
    [
        pytest.param("gqa", False, None, id="gqa"),
        pytest.param("gqa", False, "FULL_DECODE_ONLY", id="full-graphs"),
        pytest.param("gqa", True, "PIECEWISE", id="piecewise-graphs"),
        pytest.param("sliding", False, None, id="sliding"),
        pytest.param("mla", True, None, id="mla"),
        pytest.param("sfa", True, None, id="sfa"),
    ],
)
def test_the_host_tier(model, use_layerwise, graphs):
    with engine(model, host_store(use_layerwise=use_layerwise), NO_PREFIX_CACHE, graphs=graphs) as server:
        assert_reuses(server)


@pytest.mark.full
def test_another_engine_loads_from_the_pool():
    with PoolServers() as pool, serving(engine("gqa", pool.config()), engine("gqa", pool.config())) as engines:
        assert_reuses(*engines, tier="pool")


@pytest.mark.full
def test_recurrent_state_needs_vllms_prefix_cache():
    with pytest.raises(RuntimeError, match="the store needs --enable-prefix-caching for recurrent state"):
        engine("gdn", host_store(), NO_PREFIX_CACHE).wait()
