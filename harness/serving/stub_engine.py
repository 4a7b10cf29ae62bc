"""An engine without a model. It speaks vLLM's HTTP and our callback protocol, and misbehaves on request."""

import asyncio
import json
import uuid
from dataclasses import dataclass, field

import aiohttp
import msgspec
import xxhash
from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.engine_info import INFO_METRIC, EngineInfo
from vllm_ascend_kv.rendezvous.tickets import SEALED, Invitation, Pairing, Registration, Setback, Ticket

DONE = b"data: [DONE]\n\n"


def event(document):
    return b"data: " + msgspec.json.encode(document) + b"\n\n"


def metrics_of(*connectors):
    """The /metrics of a vLLM with these `EngineInfo`s."""
    registry = CollectorRegistry()
    Gauge("vllm:num_requests_running", "", registry=registry)
    info = Gauge(INFO_METRIC, "", EngineInfo._fields, registry=registry)
    for connector in connectors:
        info.labels(*connector).set(1)
    return generate_latest(registry).decode()


def digest_of(prompt):
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(prompt))


@dataclass
class Call:
    """One request, as the engine saw it."""

    request: web.Request
    body: dict
    pairings: list = field(default_factory=list)  # A future for each engine request.
    cancelled: bool = False

    @property
    def params(self):
        params = self.body.get("kv_transfer_params") or {}
        return params.get(SEALED, params)

    @property
    def invitation(self):
        return msgspec.convert(self.params["invitation"], Invitation)

    async def open_stream(self):
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(self.request)
        return stream


class StubEngine:
    """Assign an `async def (engine, call)` to `behaviour` to replace the usual answer."""

    def __init__(self, name, trust=None, keep_calls=True):
        self.name = name
        self.calls = []
        self.behaviour = StubEngine.answer
        self.cached_tokens = None
        self.health_status = 200
        self.health_delay = 0
        self.metrics = None  # The text of its /metrics, which it lacks by default.
        self.scheduler_is_frozen = False
        self.handshakes = 0
        self.host, self.port = "127.0.0.1", 0
        self._trust = trust or Trust(None)
        self._keep_calls = keep_calls
        self._registrations = set()

    async def start(self):
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._scheduler = await asyncio.start_server(self._start_handshake, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._scheduler.sockets[0].getsockname()[1]}"
        app = web.Application(client_max_size=2**30)
        app.add_routes([web.get("/health", self._health), web.get("/metrics", self._metrics)])
        app.add_routes([web.route("*", "/{route:(?!status$).*}", self._handle)])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, self.host, self.port, backlog=4096)
        await self._site.start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://{self.host}:{self.port}"
        return self

    async def stop(self):
        if self._runner.server:
            await self._runner.cleanup()
        for registration in self._registrations:
            registration.cancel()
        self._scheduler.close()
        await self._session.close()

    async def stop_listening(self):
        """Open requests stay open, as on a vLLM after SIGTERM."""
        await self._site.stop()
        busy = {None, *(call.request.transport for call in self.calls)}
        for transport in {connection.transport for connection in self._runner.server.connections} - busy:
            transport.close()

    def stop_scheduler(self):
        self._scheduler.close()

    async def report(self, call, cause, detail):
        """Tells the proxy that the hand-off has failed, and returns the status of its answer."""
        setback = Setback(call.invitation.transfer, cause, detail).signed(self._trust)
        async with self._session.post(
            f"{call.invitation.callback}/setback", data=msgspec.json.encode(setback)
        ) as reply:
            return reply.status

    def registration_for(self, call, prompt):
        ticket = Ticket(
            transfer=call.invitation.transfer, digest=digest_of(prompt), address=self.address, boot=self.name
        )
        role = "prefill" if call.params["do_remote_decode"] else "decode"
        return Registration(id=uuid.uuid4().hex, role=role, ticket=ticket.signed(self._trust))

    async def post(self, call, registration):
        """The `Pairing`, or the status that refused the registration."""
        while True:
            async with self._session.post(call.invitation.callback, data=msgspec.json.encode(registration)) as response:
                if response.status == 200:
                    return msgspec.json.decode(await response.read(), type=Pairing)
                if response.status != 202:
                    return response.status

    async def meet(self, call):
        """Registers once for each prompt and sample. Like a real engine, only D waits for the answers."""
        if "invitation" not in call.params:
            return
        prompt = call.body.get("prompt", "")
        for one_prompt in prompt if isinstance(prompt, list) else [prompt]:
            for _ in range(int(call.body.get("n", 1))):
                call.pairings.append(asyncio.create_task(self.post(call, self.registration_for(call, one_prompt))))
                call.pairings[-1].add_done_callback(self._registrations.discard)
        self._registrations.update(call.pairings)
        if call.params["do_remote_prefill"]:
            await asyncio.wait(call.pairings)

    async def answer(self, call):
        usage = {"prompt_tokens": 100}
        if self.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        document = {"choices": [{"text": self.name}], "kv_transfer_params": call.params or None}
        if not call.body.get("stream"):
            await self.meet(call)
            return web.json_response({**document, "usage": usage})
        stream = await call.open_stream()
        await self.meet(call)
        await stream.write(event(document) + event({"choices": [], "usage": usage}) + DONE)
        return stream

    async def _handle(self, request):
        call = Call(request, json.loads(body) if (body := await request.read()).startswith(b"{") else {})
        if self._keep_calls:
            self.calls.append(call)
        try:
            return await self.behaviour(self, call)
        except asyncio.CancelledError:
            call.cancelled = True
            raise

    async def _health(self, request):
        await asyncio.sleep(self.health_delay)
        return web.Response(status=self.health_status)

    async def _metrics(self, request):
        return web.Response(status=404) if self.metrics is None else web.Response(text=self.metrics)

    async def _start_handshake(self, reader, writer):
        if self.scheduler_is_frozen:
            await reader.read()
        else:
            writer.write(b"\xff")
            self.handshakes += 1
        writer.close()
