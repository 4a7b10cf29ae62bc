"""Under vllm-ascend's KVPP a rank registers every layer, but holds the KV of only those that it owns."""

import pytest

from harness.rig.engine import expected_output, run
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import fresh, pair, prefill_first
from vllm_ascend_kv.connectors import compat

pytestmark = pytest.mark.both_vllms
LAYERS = layers_of("mla", "mla", "mla")
OWNERS = {LAYERS[0].name: 1, LAYERS[1].name: 0}  # The last, like a draft's, has none.


def with_kvpp(vllm_config):
    vllm_config.additional_config = {"enable_kvpp": True}


@pytest.mark.parametrize("tp", [1, 2])
def test_d_reads_each_layer_from_its_owner(monkeypatch, tp):
    monkeypatch.setattr(compat, "kvpp_owners", lambda *_: OWNERS)
    with pair(LAYERS, {"tp": 2, "configure": with_kvpp}, {"tp": tp}) as (p, d):
        params = prefill_first(p, prompt := fresh(40))
        for name, owner in OWNERS.items():
            for view in p.ranks[1 - owner].caches[name][1]:
                view.zero_()
        request = d.submit(prompt, params)
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt)
        assert d.metric("tokens_total", "handoff") == len(prompt) - 1
