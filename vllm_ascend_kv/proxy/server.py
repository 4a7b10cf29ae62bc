"""The routes that clients call, and the proxy's start-up and shutdown."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

import aiohttp
import prometheus_client
from aiohttp import web
from yarl import URL

from vllm_ascend_kv.control.trust import SECRET_VARIABLE, Trust
from vllm_ascend_kv.proxy import discovery, routes
from vllm_ascend_kv.proxy.admin import Admin, check_protection
from vllm_ascend_kv.proxy.attempts import RequestAttempts, Shared, ask_for_stored_response
from vllm_ascend_kv.proxy.callback import BACKLOG, CallbackServer
from vllm_ascend_kv.proxy.engines import ROLES, Role
from vllm_ascend_kv.proxy.errors import ErrorReply
from vllm_ascend_kv.proxy.fleet import Fleet
from vllm_ascend_kv.proxy.metrics import ProxyMetrics
from vllm_ascend_kv.proxy.prefixes import Conversations
from vllm_ascend_kv.proxy.relay import ClientLeft, Relay
from vllm_ascend_kv.proxy.requests import ClientRequest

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
    admin_host: str = "127.0.0.1"
    admin_port: int | None = None
    admin_token: str | None = field(default=None, repr=False)
    max_open_requests: int | None = None
    access_log: bool = True
    decode_affinity: bool = True
    local_prefill_tokens: int = 0

    def sources(self, *, dns: bool) -> list[tuple[Role, URL]]:
        """The engines' addresses, or the names that stand for addresses."""
        listed = zip(ROLES, (self.prefill, self.decode), strict=True)
        return [(role, url) for role, urls in listed for url in urls if (url.scheme == discovery.DNS_SCHEME) == dns]


class Proxy:
    """The routes that clients call, and the state that their requests share."""

    def __init__(self, settings: ProxySettings, trust: Trust, session: aiohttp.ClientSession) -> None:
        self.fleet = Fleet(settings.sources(dns=False), session)
        self.callback = CallbackServer(trust, settings.callback_host, settings.callback_port)
        self.draining = False
        self._settings = settings
        self._session = session
        self._open_requests: set[asyncio.Timeout] = set()  # Expiring one interrupts its request.
        self._metrics = ProxyMetrics(self.fleet, self.callback)
        self._metrics.open_requests.set_function(lambda: len(self._open_requests))
        conversations = Conversations() if settings.decode_affinity else None
        self._shared = Shared(self.fleet, self.callback, self._metrics, conversations, settings.local_prefill_tokens)
        self.app = web.Application(client_max_size=settings.max_body_mib * MIB)
        posted = (*routes.HANDED_OFF, *routes.COMPUTED_ALONE, *routes.CONVERSIONS, f"{routes.STORED_RESPONSE}/cancel")
        for method, paths in (("POST", posted), ("GET", (*routes.LOOK_UPS, routes.STORED_RESPONSE))):
            self.app.add_routes(web.route(each, path, self._serve) for path in paths for each in (method, "OPTIONS"))
        self.app.add_routes(
            [
                web.get("/live", self._live),
                web.get("/health", self._health),
                web.get("/status", self.status),
                web.get("/metrics", self._export_metrics),
            ]
        )

    async def drain(self) -> None:
        """Waits for the open requests. Those that outlast the wait, or its cancellation, end with an error."""
        self.draining = True
        seconds = self._settings.drain_seconds
        if self._open_requests:
            logger.info("Waiting up to %g s for %d open requests", seconds, len(self._open_requests))
        deadline = time.monotonic() + seconds
        try:
            while self._open_requests and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
        finally:
            for interrupter in self._open_requests:
                interrupter.reschedule(0)

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        assert request.match_info.route.resource
        route = request.match_info.route.resource.canonical
        arrival, status = time.monotonic(), CLIENT_LEFT
        relay = Relay(self._session, request)
        try:
            try:
                async with self._admitted():
                    await self._answer(route, request, relay)
            except ErrorReply as error:
                status = error.status
                return await relay.fail(error)
            assert relay.response is not None
            status = relay.response.status
            if route in routes.HANDED_OFF and request.method == "POST":
                self._metrics.first_byte.observe(relay.answered_at - arrival)
            return relay.response
        except ClientLeft:
            return web.Response(status=CLIENT_LEFT)
        finally:
            self._metrics.requests.labels(route, status).inc()
            if self._settings.access_log:  # After the reply has been written.
                asyncio.get_running_loop().call_soon(_log_access, request, relay, status, arrival)

    @contextlib.asynccontextmanager
    async def _admitted(self) -> AsyncIterator[None]:
        """Counts a request as open, if the proxy can take it."""
        if self.draining:
            raise ErrorReply.saying(503, "The proxy is shutting down.")
        if (limit := self._settings.max_open_requests) and len(self._open_requests) >= limit:
            message = f"The proxy has {limit} open requests (--max-open-requests)."
            raise ErrorReply.saying(429, message, {"Retry-After": "1"})
        try:
            async with asyncio.timeout(None) as interrupter:
                self._open_requests.add(interrupter)
                try:
                    yield
                finally:
                    self._open_requests.remove(interrupter)
        except TimeoutError:
            raise ErrorReply.saying(503, "The proxy shut down before the answer was complete.") from None

    async def _answer(self, route: str, request: web.Request, relay: Relay) -> None:
        if request.method == "OPTIONS":  # The engines' CORS settings decide.
            return await RequestAttempts(self._shared, relay, ClientRequest("", b"", is_json=False)).run()
        if "id" in request.match_info:
            return await ask_for_stored_response(self.fleet, relay, None)
        is_json = request.method == "POST" and route not in routes.UPLOADS
        parsed = ClientRequest(route, await _read_body(request), is_json=is_json)
        relay.adopt_id(parsed.field("request_id"))
        relay.may_be_cancelled = route == routes.RESPONSES and parsed.is_on("background")
        if parsed.continues_a_response:
            return await ask_for_stored_response(self.fleet, relay, parsed.decode_body(None))
        await RequestAttempts(self._shared, relay, parsed).run()

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _health(self, request: web.Request) -> web.Response:
        ready = not self.draining and all(map(self.fleet.up, ROLES))
        report: dict[str, dict[str, str]] = {role: {} for role in ROLES}
        for engine in self.fleet.engines:
            state, detail = self.fleet.state(engine)
            report[engine.role][engine.address] = detail or state
        return web.json_response(report, status=200 if ready else 503)

    async def status(self, request: web.Request) -> web.Response:
        return web.json_response({"instances": self.fleet.describe(), "open_requests": len(self._open_requests)})

    async def _export_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=prometheus_client.generate_latest(self._metrics.registry), content_type="text/plain")


async def _read_body(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) > request.client_max_size:  # No need to read it.
            raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        limit = request.client_max_size // MIB
        raise ErrorReply.saying(413, f"The request's body is over {limit} MiB (--max-body-mib).") from None
    except web.RequestPayloadError as error:
        raise ErrorReply.saying(400, f"The request's body cannot be read: {error}") from None


def _log_access(request: web.Request, relay: Relay, status: int, arrival: float) -> None:
    facts = {
        "id": repr(relay.request_id),
        **relay.engines,
        "handoff": relay.outcome,
        "attempts": relay.attempts,
        "first_byte": relay.answered_at and f"{relay.answered_at - arrival:.3f}",
        "seconds": f"{time.monotonic() - arrival:.3f}",
    }
    text = " ".join(f"{name}={value}" for name, value in facts.items() if value)
    logger.info('%s "%s %s" %d %s', request.remote, request.method, request.rel_url.raw_path, status, text)


@contextlib.asynccontextmanager
async def running(settings: ProxySettings, trust: Trust) -> AsyncIterator[str]:
    """Serves while the block runs, and gives the proxy's URL. Open requests then get time to finish."""
    if settings.admin_port is not None:
        check_protection(settings.admin_host, settings.admin_token, trust)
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
        stack.enter_context(proxy.fleet.watching())
        for role, name in settings.sources(dns=True):
            stack.callback(asyncio.create_task(discovery.follow(proxy.fleet, role, name)).cancel)

        async def listen(app: web.Application, host: str, port: int) -> tuple[web.TCPSite, str]:
            runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await (site := web.TCPSite(runner, host, port, backlog=BACKLOG)).start()
            return site, str(URL.build(scheme="http", host=host, port=runner.addresses[0][1]))

        if settings.admin_port is not None:
            admin = Admin(proxy.fleet, session, settings.admin_token, proxy.status)
            logger.info(
                "The admin port is at %s", (await listen(admin.app, settings.admin_host, settings.admin_port))[1]
            )
        listener, url = await listen(proxy.app, settings.host, settings.port)

        yield url

        await listener.stop()
        await proxy.drain()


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
