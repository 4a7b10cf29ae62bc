import asyncio

import pytest
from yarl import URL

from tests.support.routers.stub_deployment import deployment, hang, in_event_loop, until
from vllm_ascend_kv.proxy import engines
from vllm_ascend_kv.proxy.engines import EngineInstance, parse_engine_url
from vllm_ascend_kv.proxy.routing import choose_prefill


def prefill_engines(count):
    return [EngineInstance("prefill", URL(f"http://p{index}")) for index in range(count)]


def test_a_prefix_returns_to_its_engine_until_the_queue_outweighs_it():
    fleet = prefill_engines(3)
    homes = {text: choose_prefill(fleet, text * 8000)[0] for text in (b"a", b"b", b"c")}
    assert set(homes.values()) == set(fleet)
    homes[b"b"].load = 1000
    chosen, tokens = choose_prefill(fleet, b"b" * 8000 + b"a further turn")
    assert chosen is homes[b"b"] and tokens < 250
    homes[b"b"].load = 3000
    assert choose_prefill(fleet, b"b" * 8000)[0] is not homes[b"b"]


def test_the_memory_of_prefixes_is_bounded(monkeypatch):
    monkeypatch.setattr(engines, "REMEMBERED_PREFIXES", 20)
    fleet = prefill_engines(1)
    costs = [choose_prefill(fleet, text * 4096)[1] for text in (b"a", b"a", b"b", b"c", b"a")]
    assert costs[1] < costs[0] == costs[4]


@in_event_loop
async def test_a_burst_spreads_over_the_engines():
    async with deployment(prefill=2, decode=2) as proxy:
        fleet = proxy.prefill + proxy.decode
        for engine in fleet:
            engine.behaviour = hang
        burst = [asyncio.create_task(proxy.post(prompt=str(index) * 1000)) for index in range(8)]
        await until(lambda: sum(len(engine.calls) for engine in fleet) == 16)
        assert [len(engine.calls) for engine in fleet] == [4] * 4
        for request in burst:
            request.cancel()


@pytest.mark.parametrize("text", ["host:81", "http://host:81/", "http://host:81/v1", "http://host:81/v1/"])
def test_engine_urls_as_people_write_them(text):
    assert EngineInstance("decode", parse_engine_url(text)).address == "http://host:81"


@pytest.mark.parametrize("text", ["", "ftp://host", "http://host:port", "http://user:word@host", "http://host?a=1"])
def test_bad_engine_urls_are_named(text):
    with pytest.raises(ValueError, match="URL"):
        parse_engine_url(text)
