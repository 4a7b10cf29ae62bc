import torch

from vllm_ascend_kv.memory.clearing import DraftClearer
from vllm_ascend_kv.memory.describing import LayerSpec, describe
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.memory.layout import CacheGroup


def test_only_the_drafts_block_is_zeroed_where_a_state_begins_at_the_same_address():
    """vllm-ascend 0.23 lays a hybrid's keys over its states."""
    memory = torch.ones(6, 64 * 8)
    caches = {"draft": [memory.view(24, 16, 1, 8)], "state": [memory.view(6, 8, 8, 8)]}
    specs = {"draft": LayerSpec(0, is_draft=True), "state": LayerSpec(1)}
    layout = describe(caches, specs, [CacheGroup(64), CacheGroup(64, recurrent=True)], 6)
    DraftClearer(layout, Device(), caches).clear({0: [1, 5]})
    assert memory.mean(1).tolist() == [1, 0, 1, 1, 1, 0]
