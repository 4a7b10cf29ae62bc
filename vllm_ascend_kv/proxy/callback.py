"""The HTTP listener where engines register. It is apart from the clients' port, so a firewall can tell them apart."""

import asyncio
import contextlib
import logging
import socket
from typing import TypeVar

import msgspec
from aiohttp import web
from yarl import URL

from vllm_ascend_kv.control.addresses import local_address_towards
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.proxy.engines import EngineInstance
from vllm_ascend_kv.proxy.errors import EngineLost, ErrorReply
from vllm_ascend_kv.proxy.pairing import Transfer
from vllm_ascend_kv.rendezvous.tickets import CALLBACK_HOLD_SECONDS, Invitation, Registration, Setback, Ticket

logger = logging.getLogger(__name__)

MAX_REGISTRATION_BYTES = 4096
MAX_SCHEDULERS = 256
LINGER_SECONDS = 5.0
BACKLOG = 4096

T = TypeVar("T")


class CallbackServer:
    """Passes each `Registration` to its `Transfer`, and holds the HTTP request until that has an answer.

    Unless `host` is given, it listens on each local address that leads to an engine.
    """

    def __init__(self, trust: Trust, host: str | None, port: int) -> None:
        self.open_transfers = 0
        self._trust = trust
        self._host = host
        self._port = port
        self._transfers: dict[str, Transfer] = {}
        self._origin_by_host: dict[str, str] = {}
        self._opening = asyncio.Lock()
        app = web.Application(client_max_size=MAX_REGISTRATION_BYTES)
        app.router.add_post("/transfers/{transfer}", self._register)
        app.router.add_post("/transfers/{transfer}/setback", self._note_setback)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self, engines: list[EngineInstance]) -> None:
        await self._runner.setup()
        if self._host:
            await self._origin_at(self._host)
        for engine in engines:
            with contextlib.suppress(EngineLost):  # Its name may resolve later.
                engine.callback_origin = await self._origin_at(self._host or await _local_address_towards(engine))

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def listen_for(self, engine: EngineInstance) -> None:
        """Makes sure that there is a listener which this engine can reach."""
        if not engine.callback_origin:
            host = self._host or await _local_address_towards(engine)
            try:
                engine.callback_origin = await self._origin_at(host)
            except OSError as error:
                raise EngineLost(f"{engine} cannot call back, as the proxy cannot listen at {host}: {error}") from error

    async def _origin_at(self, host: str) -> str:
        async with self._opening:
            if host not in self._origin_by_host:
                listener = _bind(host, self._port)
                await web.SockSite(self._runner, listener, backlog=BACKLOG).start()
                origin = URL.build(scheme="http", host=host, port=listener.getsockname()[1])
                self._origin_by_host[host] = str(origin)
                logger.info("Engines call back at %s", origin)
        return self._origin_by_host[host]

    def invitation(self, transfer: Transfer, engine: EngineInstance) -> Invitation:
        url = f"{engine.callback_origin}/transfers/{transfer.id}"
        return Invitation(transfer=transfer.id, callback=url, claims=transfer.claims).signed(self._trust)

    def open(self, transfer: Transfer) -> None:
        self._transfers[transfer.id] = transfer
        self.open_transfers += 1

    def close(self, transfer: Transfer) -> None:
        """End the transfer. It stays known for a while, so that a late P still learns how many claims to wait for."""
        transfer.end()
        self.open_transfers -= 1
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self._transfers.pop, transfer.id)

    async def _register(self, request: web.Request) -> web.Response:
        try:
            transfer, registration = await self._read(request, Registration)
            self._check(registration.ticket, transfer)
            pending = transfer.register(registration)
        except ErrorReply as error:
            return error.response()
        schedulers = transfer.engines[registration.role].schedulers
        if len(schedulers) < MAX_SCHEDULERS:
            schedulers.setdefault(registration.ticket.address, False)
        if not pending.settled.is_set():
            try:
                async with asyncio.timeout(CALLBACK_HOLD_SECONDS):
                    await pending.settled.wait()
            except TimeoutError:
                return web.Response(status=202)
        if pending.pairing is None:
            return ErrorReply.saying(410, "The transfer is over.").response()
        return web.Response(body=msgspec.json.encode(pending.pairing), content_type="application/json")

    async def _note_setback(self, request: web.Request) -> web.Response:
        try:
            transfer, setback = await self._read(request, Setback)
            self._check(setback, transfer)
        except ErrorReply as error:
            return error.response()
        transfer.note_setback(setback)
        return web.Response()

    async def _read(self, request: web.Request, kind: type[T]) -> tuple[Transfer, T]:
        transfer = self._transfers.get(request.match_info["transfer"])
        if transfer is None:
            raise ErrorReply.saying(404, "The proxy knows no such transfer.")
        try:
            return transfer, msgspec.json.decode(await request.read(), type=kind)
        except (ValueError, RecursionError) as error:
            raise ErrorReply.saying(400, f"Not a {kind.__name__.lower()}: {error}") from error

    def _check(self, signed: Ticket | Setback, transfer: Transfer) -> None:
        name = type(signed).__name__.lower()
        if signed.transfer != transfer.id:
            raise ErrorReply.saying(403, f"The {name} is for another transfer.")
        if not signed.is_authentic(self._trust):
            raise ErrorReply.saying(403, f"The {name}'s signature is wrong; is ASCEND_KV_SECRET the same everywhere?")


async def _local_address_towards(engine: EngineInstance) -> str:
    try:
        return await asyncio.to_thread(local_address_towards, engine.url.host or "", engine.url.port or 0)
    except OSError as error:
        raise EngineLost(f"{engine} has no route: {error}") from error


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, 0), family=family).close()
    except OSError:
        host = ""  # Not an address of this machine, so a NAT or a service forwards it here.
    return socket.create_server((host, port), family=family)
