"""The hand-off and store workers on an NPU: the emulator, or under `pytest -m npu` the hardware."""

from concurrent.futures import wait
from contextlib import contextmanager

import pytest
import torch

from harness.rig.engine import RigEngine, run
from harness.rig.fake_model import WrongKV, allocator, layers_of
from harness.rig.handoffs import assert_hands_off, both_at_once, pair
from harness.rig.stores import serve, store_engine
from harness.serving.evidence import fresh_prompt
from harness.serving.evidence import handoff_config as config
from harness.serving.pool import PoolServers, store_config
from tests.support.npu.devices import HARDWARE, device_named, emulated
from tests.support.npu.rig import rig_on
from tests.support.transport.movers import device_for
from vllm_ascend_kv.memory.device import Device
from vllm_ascend_kv.transport.mooncake_engine import shared_engine

B = 16
HYBRID = layers_of("mla", "window", "state")
DEVICES = [emulated("stand-in"), HARDWARE]


@contextmanager
def engines_on(name):
    """With Mooncake's rules for an NPU, under which engines must start before the first transfer."""
    with device_for(f"mooncake/{name}") as device, rig_on(device):
        yield


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize(
    ("connector", "both", "on_p", "on_d"),
    [
        pytest.param("Layerwise", {"async_scheduling": True}, {}, {}, id="layerwise"),
        pytest.param("Pull", {"allocate": allocator("split")}, {}, {}, id="pull"),
        pytest.param("Layerwise", {"hooks": "none", "block_size": 128}, {}, {}, id="no hooks"),
        pytest.param("Layerwise", {}, {"tp": 2}, {"allocate": allocator("hnd")}, id="unequal TP into HND"),
        pytest.param("Layerwise", {"layers": HYBRID}, {}, {}, id="hybrid"),
    ],
)
def test_a_handoff(name, connector, both, on_p, on_d):
    producer, consumer = (
        config(role, f"AscendKV{connector}Connector", verify=True) for role in ("producer", "consumer")
    )
    with engines_on(name), RigEngine(producer, **both, **on_p) as p, RigEngine(consumer, **both, **on_d) as d:
        for length in (2, B + 1, 300):
            assert_hands_off(p, d, fresh_prompt(length))


@pytest.mark.parametrize("name", DEVICES)
def test_hand_offs_go_on_after_sleep(name):
    with engines_on(name), pair(layers_of("full")) as (p, d):
        for sleeper in (p, d, p):
            assert_hands_off(p, d, fresh_prompt(100))
            sleeper.sleep()
            sleeper.wake()
        assert_hands_off(p, d, fresh_prompt(100))


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("options", [{}, {"load_async": False}, {"use_layerwise": True}], ids=str)
def test_the_host_tier(name, options):
    with engines_on(name), store_engine(store_config(host_size="8MiB", **options), async_scheduling=True) as engine:
        for length in (B + 1, 9 * B + 5):
            prompt = fresh_prompt(length) + fresh_prompt(2 * B)
            assert serve(engine, prompt[:length]) == (0, 0)
            assert serve(engine, prompt) == (length // B * B, 0)


@pytest.mark.parametrize("name", DEVICES)
def test_the_pool(name):
    if name == "stand-in":
        shared_engine("127.0.0.1", Device())  # The real store needs the real engine, which here has only TCP.
    with PoolServers(started=False) as pool, device_named(name) as device, rig_on(device):
        pool.start_master()
        lending = pool.config(segment_size="1GiB" if name == "npu" else "32MiB")
        with store_engine(lending) as writer, store_engine(pool.config()) as reader:
            prompt = fresh_prompt(6 * B + 1)
            assert serve(writer, prompt) == (0, 0)
            assert serve(reader, prompt) == (0, 6 * B)


@pytest.mark.emulated
def test_a_handoff_that_skips_its_events_is_noticed(monkeypatch):
    with engines_on("stand-in"), RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        monkeypatch.setattr(torch.npu.Event, "synchronize", lambda event: None)
        _, request = both_at_once(p, d, fresh_prompt(40))
        p.after_layer = lambda name: name == p.layers[-1].name and run(d, until=request.is_finished)
        with pytest.raises(WrongKV):
            run(d, p)


@pytest.mark.emulated
def test_a_store_that_skips_its_events_is_noticed(monkeypatch):
    with engines_on("stand-in"), store_engine(store_config(host_size="8MiB", use_layerwise=True)) as engine:
        monkeypatch.setattr(torch.npu.Event, "synchronize", lambda event: None)
        engine.after_layer = lambda name: wait(engine.ranks[0].connector._worker._layer_saves)
        serve(engine, prompt := fresh_prompt(3 * B + 1))
        with pytest.raises(WrongKV):
            serve(engine, prompt)
