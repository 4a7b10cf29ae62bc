"""An engine with `enable_kvpp`, of whose ranks each keeps other layers."""

from functools import partial

import pytest

from harness.serving.evidence import handoff_config
from harness.serving.pool import PoolServers
from tests.support.ascend.engines import MTP, assert_hands_off, assert_reuses, decoder, deployment, engine, serving

pytestmark = pytest.mark.full

TP2 = ("--tensor-parallel-size", 2)


@pytest.mark.parametrize(
    ("model", "ranks", "draft", "layerwise"),
    [
        pytest.param("mla", TP2, (), False, id="mla-pull"),
        pytest.param("mla-mtp", TP2, MTP, True, id="mla-with-a-draft"),
        pytest.param("sfa", ("--prefill-context-parallel-size", 2), (), True, id="sfa-with-pcp"),
    ],
)
def test_d_reads_each_layer_from_its_owner(model, ranks, draft, layerwise):
    """vllm-ascend admits it only under the names of its own connectors."""
    config = handoff_config("producer", "MooncakeConnectorV2", use_layerwise=layerwise)
    config["kv_connector_module_path"] = "vllm_ascend_kv"
    p = engine(model, config, *ranks, *draft, additional={"enable_kvpp": True})
    with deployment(p, decoder(model, *draft)) as deployed:
        assert_hands_off(*deployed, max_tokens=4, allowed_token_ids=[100])


@pytest.mark.parametrize("draft", [(), MTP], ids=["shares with a plain engine", "with a draft"])
def test_the_store_keeps_each_ranks_layers(draft):
    with PoolServers() as pool:

        def storing(*flags, **settings):
            config = pool.config(use_layerwise=True, load_async=False)
            config |= {"kv_connector": "AscendStoreConnector", "kv_connector_module_path": "vllm_ascend_kv"}
            return engine(
                "mla-mtp" if draft else "mla", config, "--no-enable-prefix-caching", *flags, *draft, **settings
            )

        dealt = partial(storing, *TP2, additional={"enable_kvpp": True})
        with serving(dealt(), dealt() if draft else storing()) as (first, second):
            # A block's key waits for the token after it, on which a draft's KV depends.
            for writer, reader, tier in ((first, first, "host"), (first, second, "pool"), (second, first, "pool")):
                assert_reuses(writer, reader, tier, lengths=(5, 130, 600))
