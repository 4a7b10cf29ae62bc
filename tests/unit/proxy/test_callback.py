import asyncio

import aiohttp
import msgspec
import pytest
from aiohttp import web

from harness.serving.stub_engine import digest_of
from tests.support.routers.stub_deployment import deployment, hang, in_event_loop, refuse, until
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.proxy import callback, pairing
from vllm_ascend_kv.rendezvous.tickets import Pairing


async def idle(engine, call):
    await asyncio.Event().wait()


async def open_transfer(proxy):
    """Starts a request whose engines do nothing, so that the test can register in their names."""
    (p,), (d,) = proxy.prefill, proxy.decode
    p.behaviour = d.behaviour = idle
    request = asyncio.create_task(proxy.post(n=2))
    await until(lambda: p.calls and d.calls)
    return request, p, d


@in_event_loop
async def test_every_sample_of_every_prompt_gets_its_own_prompts_ticket():
    async with deployment(secret="s") as proxy:
        await proxy.complete(prompt=["a", "b", "a"], n=3)
        (p_call,), (d_call,) = proxy.prefill[0].calls, proxy.decode[0].calls
        tickets = [registration.result().ticket for registration in d_call.pairings]
        assert [ticket.digest for ticket in tickets] == [digest_of(prompt) for prompt in "aaabbbaaa"]
        assert all(ticket.boot == "p0" and ticket.is_authentic(Trust("s")) for ticket in tickets)
        assert await asyncio.gather(*p_call.pairings) == [Pairing(claims=3)] * 3
        assert p_call.invitation.is_authentic(Trust("s")) and d_call.invitation.is_authentic(Trust("s"))


@in_event_loop
async def test_a_prompt_that_p_never_saw_is_left_to_d(monkeypatch, caplog):
    monkeypatch.setattr(pairing, "LATE_PREFILL_REGISTRATION_SECONDS", 0.01)

    async def render_differently(engine, call):
        call.body["prompt"] = "another"
        return await engine.answer(call)

    async with deployment() as proxy:
        proxy.prefill[0].behaviour = render_differently
        proxy.decode[0].cached_tokens = 16
        answer = await proxy.complete()
        assert proxy.decode[0].calls[0].pairings[0].result() == Pairing(ticket=None)
        assert await proxy.prefill[0].calls[0].pairings[0] == Pairing(claims=0)
        assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 16}
        assert "moved no KV" in caplog.text


@in_event_loop
async def test_ps_registration_may_trail_its_reply(monkeypatch):
    monkeypatch.setattr(pairing, "LATE_PREFILL_REGISTRATION_SECONDS", 100)

    async def only_reply(engine, call):
        return web.json_response({})

    async with deployment() as proxy:
        (p,), (d,) = proxy.prefill, proxy.decode
        p.behaviour = only_reply
        request = asyncio.create_task(proxy.complete())
        await until(lambda: p.calls)
        await proxy.until_metric("engine_load", 0, role="prefill")
        await p.meet(p.calls[0])
        await request
        assert d.calls[0].pairings[0].result().ticket.boot == "p0"


@in_event_loop
async def test_a_repeated_registration_claims_once_and_late_registrations_learn_the_outcome(monkeypatch):
    monkeypatch.setattr(callback, "CALLBACK_HOLD_SECONDS", 0.005)
    async with deployment() as proxy:
        request, p, d = await open_transfer(proxy)
        offer, claim = p.registration_for(p.calls[0], "x"), d.registration_for(d.calls[0], "x")
        p_answer = asyncio.create_task(p.post(p.calls[0], offer))
        for _ in range(3):
            assert await d.post(d.calls[0], claim) == Pairing(ticket=offer.ticket)
        await asyncio.sleep(0.02)
        assert not p_answer.done()

        request.cancel()
        assert await p_answer == Pairing(claims=1)
        assert await d.post(d.calls[0], claim) == Pairing(ticket=offer.ticket)
        assert await d.post(d.calls[0], d.registration_for(d.calls[0], "x")) == 410
        assert await p.post(p.calls[0], p.registration_for(p.calls[0], "y")) == Pairing(claims=0)


@in_event_loop
async def test_a_finished_transfer_is_forgotten(monkeypatch):
    monkeypatch.setattr(callback, "LINGER_SECONDS", 0)
    async with deployment() as proxy:
        await proxy.complete()
        (p,) = proxy.prefill
        assert await p.post(p.calls[0], p.registration_for(p.calls[0], "hello")) == 404


@in_event_loop
async def test_bad_registrations_are_refused(monkeypatch):
    monkeypatch.setattr(pairing, "MAX_REGISTRATIONS", 2)
    async with deployment(secret="s") as proxy, aiohttp.ClientSession() as outsider:
        request, p, d = await open_transfer(proxy)
        call = d.calls[0]
        good = d.registration_for(call, "x")

        def with_ticket(secret, **changes):
            ticket = msgspec.structs.replace(good.ticket, **changes).signed(Trust(secret))
            return msgspec.structs.replace(good, ticket=ticket)

        assert await d.post(call, with_ticket("wrong")) == 403
        assert await d.post(call, with_ticket(None)) == 403
        assert await d.post(call, with_ticket("s", transfer="other")) == 403
        for body, status in [(b"{", 400), (b"[]", 400), (b'{"id":"\xff"}', 400), (b" " * 5000, 413)]:
            assert (await outsider.post(call.invitation.callback, data=body)).status == status
        on_the_public_port = await proxy.client.post(f"/transfers/{call.invitation.transfer}", data=b"{}")
        assert on_the_public_port.status == 404

        offer = asyncio.create_task(p.post(p.calls[0], p.registration_for(p.calls[0], "x")))
        assert (await d.post(call, good)).ticket.boot == "p0"
        assert await d.post(call, with_ticket("s", digest="other")) == 409
        assert await d.post(call, d.registration_for(call, "x")) == 429
        request.cancel()
        assert await offer == Pairing(claims=1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("refusing", ["prefill", "decode"])
@in_event_loop
async def test_a_refusal_reaches_the_client_and_ends_the_other_request(refusing, stream):
    async with deployment(prefill=2, decode=2) as proxy:
        (p, other_p), (d, other_d) = proxy.prefill, proxy.decode
        refuser, waiter = (p, d) if refusing == "prefill" else (d, p)

        async def refuse_once_awaited(engine, call):
            await until(lambda: waiter.calls and waiter.calls[0].pairings)
            return await refuse(422, "too long")(engine, call)

        p.behaviour = hang
        refuser.behaviour = refuse_once_awaited
        assert await proxy.post(stream=stream) == (422, b'{"error": {"message": "too long", "code": 422}}')
        assert await waiter.calls[0].pairings[0] == (410 if waiter is d else Pairing(claims=0))
        assert not other_p.calls and not other_d.calls


@in_event_loop
async def test_the_callback_host_can_be_set():
    async with deployment(callback_host="localhost") as proxy:
        await proxy.complete()
        assert proxy.decode[0].calls[0].invitation.callback.startswith("http://localhost:")
