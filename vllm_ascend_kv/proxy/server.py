"""The proxy's routes, start-up and shutdown."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import aiohttp
import prometheus_client
from aiohttp import web
from yarl import URL

from vllm_ascend_kv.control.trust import SECRET_VARIABLE, Trust
from vllm_ascend_kv.proxy import health
from vllm_ascend_kv.proxy.attempts import RequestAttempts, ask_decode_engines
from vllm_ascend_kv.proxy.callback import BACKLOG, CallbackServer
from vllm_ascend_kv.proxy.engines import EngineInstance, Health
from vllm_ascend_kv.proxy.errors import ErrorReply
from vllm_ascend_kv.proxy.fleet import Fleet
from vllm_ascend_kv.proxy.metrics import ProxyMetrics
from vllm_ascend_kv.proxy.relay import ClientLeft, Relay
from vllm_ascend_kv.proxy.requests import CHAT, COMPLETIONS, RESPONSES, ClientRequest

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 3.0  # vLLM closes an idle connection after five.
CLIENT_LEFT = 499
MIB = 2**20


@dataclass(frozen=True)
class ProxySettings:
    """The flags of `ascend-kv proxy`."""

    prefill: Sequence[URL]
    decode: Sequence[URL]
    host: str = "127.0.0.1"
    port: int = 0
    callback_host: str | None = None
    callback_port: int = 0
    max_body_mib: int = 64
    drain_seconds: float = 30.0


class Proxy:
    """The routes that clients call, and the state that their requests share."""

    def __init__(self, settings: ProxySettings, trust: Trust, session: aiohttp.ClientSession) -> None:
        self.fleet = Fleet(
            prefill=[EngineInstance("prefill", url) for url in dict.fromkeys(settings.prefill)],
            decode=[EngineInstance("decode", url) for url in dict.fromkeys(settings.decode)],
            session=session,
        )
        self.callback = CallbackServer(trust, settings.callback_host, settings.callback_port)
        self.open_requests = 0
        self.draining = False
        self._session = session
        self._metrics = ProxyMetrics(self.fleet, self.callback)
        self.app = web.Application(client_max_size=settings.max_body_mib * MIB)
        self.app.add_routes(
            [
                *(web.post(route, self._serve) for route in (COMPLETIONS, CHAT, RESPONSES)),
                web.get("/v1/models", self._serve, allow_head=False),
                web.get(RESPONSES + r"/{id:[\w-]+}", self._serve, allow_head=False),
                web.post(RESPONSES + r"/{id:[\w-]+}/cancel", self._serve),
                web.get("/health", self._health),
                web.get("/metrics", self._export_metrics),
            ]
        )

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        assert request.match_info.route.resource
        route = request.match_info.route.resource.canonical
        arrival, status = time.monotonic(), CLIENT_LEFT
        relay = Relay(self._session, request)
        self.open_requests += 1
        try:
            try:
                await self._answer(route, request, relay)
            except ErrorReply as error:
                status = error.status
                return await relay.fail(error)
            assert relay.response is not None
            status = relay.response.status
            self._metrics.first_byte.observe(relay.answered_at - arrival)
            return relay.response
        except ClientLeft:
            return web.Response(status=CLIENT_LEFT)
        finally:
            self.open_requests -= 1
            self._metrics.requests.labels(route, status).inc()

    async def _answer(self, route: str, request: web.Request, relay: Relay) -> None:
        if self.draining:
            raise ErrorReply.saying(503, "The proxy is shutting down.")
        if route not in (COMPLETIONS, CHAT, RESPONSES):
            return await ask_decode_engines(self.fleet, relay, None)
        try:
            if (request.content_length or 0) > request.client_max_size:  # No need to read it.
                raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
            parsed = ClientRequest(route, await request.read())
        except web.HTTPRequestEntityTooLarge:
            limit = request.client_max_size // MIB
            raise ErrorReply.saying(413, f"The request's body is over {limit} MiB (--max-body-mib).") from None
        except web.RequestPayloadError as error:
            raise ErrorReply.saying(400, f"The request's body cannot be read: {error}") from None
        if parsed.continues_a_response:
            return await ask_decode_engines(self.fleet, relay, parsed.decode_body(None))
        await RequestAttempts(self.fleet, self.callback, relay, parsed).run()

    async def _health(self, request: web.Request) -> web.Response:
        pools = {"prefill": self.fleet.prefill, "decode": self.fleet.decode}
        ready = not self.draining and all(any(e.health is Health.UP for e in pool) for pool in pools.values())
        report = {role: {engine.address: self.fleet.state(engine) for engine in pool} for role, pool in pools.items()}
        return web.json_response(report, status=200 if ready else 503)

    async def _export_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=prometheus_client.generate_latest(self._metrics.registry), content_type="text/plain")


@contextlib.asynccontextmanager
async def running(settings: ProxySettings, trust: Trust) -> AsyncIterator[str]:
    """Serves while the block runs, and gives the proxy's URL. Open requests then get time to finish."""
    async with contextlib.AsyncExitStack() as stack:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None),  # Only the health check may decide that an engine is gone.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )
        await stack.enter_async_context(session)
        proxy = Proxy(settings, trust, session)
        stack.push_async_callback(proxy.callback.stop)
        await proxy.callback.start(proxy.fleet.engines)
        for engine in proxy.fleet.engines:
            stack.callback(asyncio.create_task(health.watch(engine, session, proxy.fleet.report_mismatches)).cancel)
        runner = web.AppRunner(proxy.app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        listener = web.TCPSite(runner, settings.host, settings.port, backlog=BACKLOG)
        await listener.start()

        yield str(URL.build(scheme="http", host=settings.host, port=runner.addresses[0][1]))

        proxy.draining = True
        await listener.stop()
        if proxy.open_requests:
            logger.info("Waiting up to %g s for %d open requests", settings.drain_seconds, proxy.open_requests)
        deadline = time.monotonic() + settings.drain_seconds
        while proxy.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)


async def serve(settings: ProxySettings) -> None:
    """Runs until SIGINT or SIGTERM. A second signal cuts the wait for open requests short."""
    trust = Trust.from_environment()
    if not trust.enabled:
        logger.warning("%s is not set, so tickets are not authenticated", SECRET_VARIABLE)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A request holds up to five sockets.

    stop = asyncio.Event()
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancel() if stop.is_set() else stop.set())
    with contextlib.suppress(asyncio.CancelledError):
        async with running(settings, trust) as url:
            gc.freeze()  # Keeps start-up's objects out of later collections, which pause every stream.
            logger.info("Serving on %s", url)
            await stop.wait()
