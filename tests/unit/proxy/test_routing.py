import asyncio
import random

import pytest
from yarl import URL

from harness.serving.stub_engine import metrics_of
from tests.support.routers.stub_deployment import deployment, hang, in_event_loop, until
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.proxy import prefixes, routing
from vllm_ascend_kv.proxy.engines import EngineInstance, parse_engine_url
from vllm_ascend_kv.proxy.prefixes import Conversations, Prompt


def prefill_engines(count):
    return [EngineInstance("prefill", URL(f"http://p{index}")) for index in range(count)]


def choose_prefill(engines, data):
    return routing.choose_prefill(engines, Prompt(data))


def text(seed, length):
    return random.Random(seed).randbytes(length // 2).hex()


class Router:
    """One proxy's view of some decode engines."""

    def __init__(self, count):
        self.engines = [EngineInstance("decode", URL(f"http://d{index}")) for index in range(count)]
        self._conversations = Conversations()

    def send(self, data):
        prompt = Prompt(data.encode())
        chosen = routing.choose_decode(self.engines, prompt, self._conversations.name(prompt))
        chosen.prompts.add(prompt)
        return self.engines.index(chosen)


@pytest.mark.parametrize("system_bytes", [0, 3000, 40_000])
def test_proxies_spread_conversations_and_agree_on_each(system_bytes):
    first, second, system = Router(4), Router(4), text("system", system_bytes)
    for index in range(8):  # Each sees for itself that the system prompt is shared.
        first.send(system + text(f"a{index}", 8000))
        second.send(system + text(f"b{index}", 8000))
    openings = [system + text(index, 8000) for index in range(200)]
    homes = [first.send(opening) for opening in openings]
    assert [second.send(opening + text("turn", 2000)) for opening in openings] == homes
    assert all(30 < homes.count(engine) < 70 for engine in range(4))


def test_a_conversation_leaves_an_overloaded_engine_and_stays_where_it_has_grown():
    router, opening = Router(2), text(1, 2000)
    home = router.send(opening)
    router.engines[1 - home].load = 8
    router.engines[home].load = 12
    assert router.send(opening + text(2, 1000)) == home
    router.engines[home].load = 13
    assert router.send(opening + text(2, 2000)) != home
    router.engines[home].load = 0
    router.engines[1 - home].load = 2
    assert router.send(opening + text(2, 3000)) != home


def test_a_new_engine_takes_new_conversations_only():
    router, openings = Router(3), [text(index, 1000) for index in range(60)]
    newcomer = router.engines.pop()
    homes = [router.send(opening) for opening in openings]
    router.engines.append(newcomer)
    assert [router.send(opening + "more") for opening in openings] == homes
    assert 2 in {router.send(text(-index, 1000)[::-1]) for index in range(60)}


@pytest.mark.parametrize(("affinity", "engines_used"), [(True, 1), (False, 2)])
@in_event_loop
async def test_the_turns_of_a_chat_return_to_one_engine(affinity, engines_used):
    async with deployment(decode=2, decode_affinity=affinity) as proxy:
        messages = []
        for turn in range(6):
            messages.append({"role": "user", "content": text(turn, 400)})
            await proxy.client.post("/v1/messages", json={"messages": messages, "max_tokens": turn + 1})
        assert sum(bool(d.calls) for d in proxy.decode) == engines_used


def decoder_with(cache="", **info):
    cache = cache or 'block_size="16",enable_prefix_caching="True",num_gpu_blocks="2000"'
    return metrics_of(EngineInfo("handoff", "kv_consumer", **info)) + f"vllm:cache_config_info{{{cache}}} 1.0\n"


OPENING = text("opening", 60_000)


@pytest.mark.parametrize(
    ("decoder", "between", "last", "is_local"),
    [
        (decoder_with(), [], {"prompt": OPENING + text(1, 380)}, True),
        (decoder_with(), [text(2, 60_000)], {"prompt": OPENING + text(1, 380)}, True),
        (decoder_with(), [text(2, 80_000)], {"prompt": OPENING + text(1, 380)}, False),
        (decoder_with(), [], {"prompt": OPENING + text(1, 420)}, False),
        (decoder_with(), [], {"prompt": "", "prompt_embeds": "AAAA"}, False),
        (decoder_with(), [], {"prompt": "", "messages": [{"content": [{"image_url": {"url": "a"}}]}]}, False),
        (decoder_with('enable_prefix_caching="False"'), [], {"prompt": OPENING + "a"}, False),
        (decoder_with(cannot_prefill="it has an NZ cache"), [], {"prompt": OPENING + "a"}, False),
    ],
    ids=["short", "still cached", "evicted", "long", "embeddings", "image", "no prefix cache", "cannot prefill"],
)
@in_event_loop
async def test_d_alone_serves_a_prompt_whose_new_part_is_short(decoder, between, last, is_local):
    async with deployment(metrics=[None, decoder], local_prefill_tokens=100) as proxy:
        for prompt in (OPENING, *between):
            await proxy.complete(prompt=prompt)
        await proxy.complete(**last)
        assert len(proxy.prefill[0].calls) == len(between) + (1 if is_local else 2)
        assert bool(proxy.decode[0].calls[-1].params) != is_local
        assert await proxy.metric("handoffs_total", outcome="local") == is_local
        assert await proxy.metric("decode_computed_tokens_total") == 0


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
    monkeypatch.setattr(prefixes, "REMEMBERED_PREFIXES", 20)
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
        assert [len(p.calls) for p in proxy.prefill] == [4, 4] and all(len(d.calls) >= 2 for d in proxy.decode)
        for request in burst:
            request.cancel()


@pytest.mark.parametrize("text", ["host:81", " host:81 ", "http://host:81/", "http://host:81/v1", "http://host:81/v1/"])
def test_engine_urls_as_people_write_them(text):
    assert EngineInstance("decode", parse_engine_url(text)).address == "http://host:81"


def test_an_engine_has_one_name_with_or_without_its_default_port():
    assert parse_engine_url("host:80") == parse_engine_url("host")


@pytest.mark.parametrize(
    "text", ["", "a..b:80", "ftp://host", "http://host:port", "http://user:word@host", "http://host?a=1", "a,b", "a:0"]
)
def test_bad_engine_urls_are_named(text):
    with pytest.raises(ValueError, match="URL"):
        parse_engine_url(text)
