"""Engines join and leave, by the admin port and by DNS."""

import asyncio
import socket

import aiohttp
import pytest
from aiohttp import web

from harness.serving.stub_engine import StubEngine
from tests.support.routers.stub_deployment import StubDeployment, deployment, in_event_loop, refuse, until
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.proxy import discovery
from vllm_ascend_kv.proxy.admin import check_protection
from vllm_ascend_kv.proxy.discovery import parse_engine_source
from vllm_ascend_kv.proxy.server import ProxySettings, running

pytestmark = pytest.mark.usefixtures("frequent_probes")


def answer_after(signal):
    async def behaviour(engine, call):
        await engine.meet(call)
        await signal.wait()
        return web.json_response({"by": engine.name})

    return behaviour


@pytest.mark.parametrize("role", ["prefill", "decode"])
@in_event_loop
async def test_a_removed_engine_gets_nothing_new_and_leaves_when_its_requests_end(role):
    async with deployment(admin=True) as proxy:
        (old,), (d,), new, may_end = (
            getattr(proxy, role),
            proxy.decode,
            await StubEngine("new").start(),
            asyncio.Event(),
        )
        d.behaviour = answer_after(may_end)
        request = asyncio.create_task(proxy.complete())
        await until(lambda: old.calls and d.calls)
        d.behaviour = StubEngine.answer
        status, reply = await proxy.change("add", role, f"127.0.0.1:{new.port}")
        assert status == 200 and reply[f"current_{role}_instances"] == [f"127.0.0.1:{e.port}" for e in (old, new)]
        _, reply = await proxy.change("remove", role, [old.url])
        assert reply[f"current_{role}_instances"] == [f"127.0.0.1:{new.port}"]
        for _ in range(3):
            await proxy.complete()
        listed = (await (await proxy.admin.get("/instances")).json())["instances"]
        assert [(e["state"], e["open_requests"]) for e in listed if e["url"] == old.url] == [("draining", 1)]
        may_end.set()
        assert await request == {"by": "d0"} and (len(old.calls), len(new.calls)) == (1, 3)
        assert old.url not in await proxy.states() and await proxy.metric("engine_up") == 2
        await new.stop()


@in_event_loop
async def test_a_draining_engine_can_be_taken_back():
    async with deployment(admin=True) as proxy:
        (d,), may_end = proxy.decode, asyncio.Event()
        d.behaviour = answer_after(may_end)
        request = asyncio.create_task(proxy.complete())
        await until(lambda: d.calls)
        await proxy.change("remove", "decode", d.url)
        status, answer = await proxy.post()
        assert status == 503 and b"none is listed" in answer and (await proxy.client.get("/health")).status == 503
        assert (await proxy.client.get("/live")).status == 200
        await proxy.change("add", "decode", [d.url, d.url])
        may_end.set()
        assert await request == await proxy.complete()


@in_event_loop
async def test_a_bad_change_changes_nothing():
    async with deployment(admin=True) as proxy:
        url, before = proxy.decode[0].url, await proxy.states()
        for verb, role, instances, status, hint in [
            ("add", "both", url, 400, "$.type"),
            ("add", "decode", 5, 400, "$.instances"),
            ("add", "prefill", [url, "ftp://host"], 400, "ftp://host"),
            ("add", "decode", [url] * 2000, 400, "1024"),
            ("remove", "decode", [url, proxy.prefill[0].url], 404, proxy.prefill[0].url),
        ]:
            got, reply = await proxy.change(verb, role, instances)
            assert got == status and hint in reply["error"]["message"]
        assert (await proxy.admin.post("/instances/add", data="{")).status == 400
        assert (await proxy.admin.get("/instances", headers={"Origin": "http://localhost"})).status == 403
        for route in ("/instances/remove", "/reset_prefix_cache", "/v1/load_lora_adapter", "/sleep"):
            assert (await proxy.client.post(route, json={"type": "decode", "instances": url})).status == 404
        assert await proxy.states() == before


@pytest.mark.parametrize(("host", "secret"), [("0.0.0.0", None), ("", None), ("127.0.0.1", "s")])
@in_event_loop
async def test_the_admin_port_needs_a_token_off_loopback_or_with_a_secret(host, secret):
    check_protection(host, "token", Trust(secret))
    with pytest.raises(ValueError, match="ASCEND_KV_ADMIN_TOKEN"):
        await running(ProxySettings([], [], admin_host=host, admin_port=0), Trust(secret)).__aenter__()


@in_event_loop
async def test_the_token_is_checked_and_never_reaches_an_engine():
    async with deployment(admin=True, secret="s", admin_token="tökén") as proxy:
        for headers in ({}, {"Authorization": "Bearer s"}, {"X-Admin-Token": ""}):
            assert (await proxy.admin.get("/instances", headers=headers)).status == 401
        for headers in ({"Authorization": "Bearer tökén"}, {"X-Admin-Token": "tökén", "Authorization": "Bearer key"}):
            assert (await proxy.admin.post("/reset_prefix_cache", headers=headers)).status == 200
        seen = [call.request.headers for call in proxy.decode[0].calls]
        assert [each.get("Authorization") for each in seen] == [None, "Bearer key"] and "tökén" not in str(seen)


@in_event_loop
async def test_a_broadcast_reports_each_engines_result():
    async def keep_the_cache(engine, call):
        return web.Response(text='{"success":false}')

    async with deployment(prefill=2, decode=2, admin=True) as proxy:
        proxy.prefill[1].behaviour, proxy.decode[0].behaviour = refuse(400, "no such file"), keep_the_cache
        await proxy.decode[1].stop()
        response = await proxy.admin.post("/v1/load_lora_adapter?a=1", json={"lora_name": "x"})
        results = (await response.json())["results"]
        assert response.status == 502 and "no such file" in results[1]["body"]
        assert [(r["ok"], r["status"]) for r in results] == [(True, 200), (False, 400), (False, 200), (False, 502)]
        (call,) = proxy.prefill[0].calls
        assert (call.request.path_qs, call.body) == ("/v1/load_lora_adapter?a=1", {"lora_name": "x"})


@in_event_loop
async def test_the_fleet_follows_a_name(monkeypatch):
    p, first, second = await StubEngine("p").start(), await StubEngine("d1").start(), StubEngine("d2")
    second.host, second.port = "127.0.0.2", first.port
    await second.start()
    records, look_ups, may_end = set(), [], asyncio.Event()

    async def addresses_of(name):
        look_ups.append(name)
        if not records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return set(records)

    monkeypatch.setattr(discovery, "addresses_of", addresses_of)
    monkeypatch.setattr(discovery, "INTERVAL_SECONDS", 0.01)
    settings = ProxySettings([parse_engine_source(p.url)], [parse_engine_source(f"dns+decoders:{first.port}")])
    async with running(settings, Trust(None)) as url, aiohttp.ClientSession(url) as client:
        proxy = StubDeployment([p], [first, second], client)
        assert (await proxy.post())[0] == 503
        records.add(first.host)
        await proxy.until_state(first, "up")
        first.behaviour = answer_after(may_end)
        request = asyncio.create_task(proxy.complete())
        await until(lambda: first.calls)
        records ^= {first.host, second.host}
        await proxy.until_state(first, "draining")
        assert (await proxy.complete())["choices"] == [{"text": "d2"}]
        may_end.set()
        assert await request == {"by": "d1"} and first.url not in await proxy.states()

        records.clear()
        look_ups.clear()
        await until(lambda: len(look_ups) > 2)
        assert (await proxy.states())[second.url] == "up" and set(look_ups) == {"decoders"}
        await second.stop()
        await proxy.until_state(second, None)
    await asyncio.gather(p.stop(), first.stop())


@in_event_loop
async def test_the_systems_resolver_is_used():
    assert "127.0.0.1" in await discovery.addresses_of("localhost")


@pytest.mark.parametrize(("text", "port"), [("dns+http://name:81/v1", 81), ("dns+name:81", 81), ("dns+name", 80)])
def test_names_as_people_write_them(text, port):
    url = parse_engine_source(text)
    assert (url.scheme, url.host, url.port) == ("dns+http", "name", port)


@in_event_loop
async def test_a_stored_response_on_one_engine_does_not_keep_another_from_leaving():
    async with deployment(decode=2, admin=True) as proxy:
        owner, other = proxy.decode
        answer = asyncio.Event()

        async def slowly(engine, call):
            await answer.wait()
            return web.json_response({})

        owner.behaviour = slowly
        request = asyncio.create_task(proxy.post("/v1/responses", previous_response_id="resp_1"))
        await until(lambda: owner.calls)
        await proxy.change("remove", "decode", other.url)
        await proxy.until_state(other, None)
        answer.set()
        assert (await request)[0] == 200
