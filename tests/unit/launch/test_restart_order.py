import itertools

import pytest

from vllm_ascend_kv.launch.deployment import Deployment
from vllm_ascend_kv.launch.rolling import restart_order


@pytest.mark.parametrize("prefill", [2, 3, 7])
@pytest.mark.parametrize("decode", [2, 3, 7])
def test_some_pair_has_the_same_weights_throughout(prefill, decode):
    *engines, _ = Deployment("m", [[]] * prefill, [[]] * decode, 80).services(itertools.count(1).__next__)
    order = restart_order(engines)
    assert sorted(engine.name for engine in order) == sorted(engine.name for engine in engines)
    for turn in range(len(order)):
        new, old = order[:turn], order[turn + 1 :]
        assert any({engine.role for engine in alike} == {"prefill", "decode"} for alike in (new, old))
