import queue
import threading
from types import SimpleNamespace

import pytest

from vllm_ascend_kv.handoff.announcer import PrefillChunk
from vllm_ascend_kv.handoff.layer_watcher import HOLD_TOKENS, LayerWatcher
from vllm_ascend_kv.handoff.messages import BlockTable

PATIENCE = 30


def chunk(offer, tokens=1):
    return PrefillChunk("transfer", offer, 0, BlockTable(tokens, []))


class SlowDevice:
    """Its events pass only when the test says so."""

    def __init__(self):
        self.events = []

    def enter_thread(self):
        pass

    def record_event(self):
        self.events.append(passed := threading.Event())
        return SimpleNamespace(synchronize=lambda: passed.wait(PATIENCE), query=passed.is_set)

    def finish(self, count):
        for event in reversed(self.events[:count]):  # So that the watcher finds all of them passed.
            event.set()


@pytest.fixture
def rig():
    device, done = SlowDevice(), queue.Queue()
    watcher = LayerWatcher(device, 4, lambda chunks, layers: done.put((chunks[0].offer, layers)))
    yield device, watcher, done
    device.finish(len(device.events))
    watcher.close()


def test_finished_layers_are_announced_together_and_unfinished_ones_wait(rig):
    device, watcher, done = rig
    watcher.expect([chunk("a")])
    for layer in (0, 1, 1, 2):
        watcher.computed([layer])
    device.finish(3)
    assert done.get(timeout=PATIENCE) == ("a", [0, 1])
    assert done.empty()
    device.finish(4)
    assert done.get(timeout=PATIENCE) == ("a", [2])


def test_a_large_layer_does_not_wait_for_the_next_poll(monkeypatch, rig):
    device, watcher, done = rig
    monkeypatch.setattr("vllm_ascend_kv.handoff.layer_watcher.COLLECT_SECONDS", 10 * PATIENCE)
    watcher.expect([chunk("a", HOLD_TOKENS)])
    for layer in range(3):
        watcher.computed([layer])
        device.finish(layer + 1)
        assert done.get(timeout=PATIENCE) == ("a", [layer])


@pytest.mark.parametrize(
    ("hold_seconds", "tokens", "sizes"),
    [
        (0, 1, [1] * 16),
        (1e9, 1, [4, 3, 2, 2, 2, 1, 1, 1]),
        (1e9, HOLD_TOKENS // 4, [2] * 6 + [1] * 4),
        (1e9, HOLD_TOKENS // 2, [1] * 16),
    ],
)
def test_small_fast_layers_are_announced_in_groups_that_shrink_to_the_end(monkeypatch, hold_seconds, tokens, sizes):
    monkeypatch.setattr("vllm_ascend_kv.handoff.layer_watcher.HOLD_SECONDS", hold_seconds)
    device, queued, announced = SlowDevice(), threading.Event(), []
    device.record_event = lambda: SimpleNamespace(synchronize=lambda: queued.wait(PATIENCE), query=lambda: False)
    watcher = LayerWatcher(device, 16, lambda _, layers: announced.append(layers))
    watcher.expect([chunk("a", tokens), chunk("b", tokens)])
    for layer in range(16):
        watcher.computed([layer])
    watcher.call((ended := threading.Event()).set, after_device=False)
    queued.set()
    assert ended.wait(PATIENCE)
    watcher.close()
    assert [layer for layers in announced for layer in layers] == list(range(16))
    assert list(map(len, announced)) == sizes


def test_steps_and_calls_keep_their_order_even_after_one_fails(rig):
    device, watcher, done = rig
    for offer in "ab":
        watcher.expect([chunk(offer)])
        watcher.computed([0])
    watcher.call(lambda: 1 / 0, after_device=True)
    watcher.call(lambda: done.put("call"), after_device=False)
    watcher.computed([1])
    watcher.expect([])
    watcher.computed([2])
    assert len(device.events) == 4
    device.finish(4)
    assert [done.get(timeout=PATIENCE) for _ in range(4)] == [("a", [0]), ("b", [0]), "call", ("b", [1])]
