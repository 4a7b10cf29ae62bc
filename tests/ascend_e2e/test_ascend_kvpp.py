"""A prefill engine with `enable_kvpp`, of whose ranks each keeps other layers."""

import pytest

from harness.serving.evidence import handoff_config
from tests.support.ascend.engines import MTP, assert_hands_off, decoder, deployment, engine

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
