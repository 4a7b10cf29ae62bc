"""The operators' listener: engines join and drain here, and what must reach every engine is sent from here."""

import asyncio
import hmac
import ipaddress
import os
from typing import Annotated, Any

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from vllm_ascend_kv.control.trust import ADMIN_TOKEN_VARIABLE, SECRET_VARIABLE, Trust
from vllm_ascend_kv.proxy import routes
from vllm_ascend_kv.proxy.engines import ROLES, EngineInstance, Role, parse_engine_url
from vllm_ascend_kv.proxy.errors import EngineLost, ErrorReply
from vllm_ascend_kv.proxy.fleet import BY_ADDRESS, Fleet

MAX_ENGINES = 1024


class _Change(msgspec.Struct):
    """The body of /instances/add and /instances/remove, as vllm-ascend's proxy takes it."""

    type: Role
    instances: str | Annotated[list[str], msgspec.Meta(max_length=MAX_ENGINES)]


def check_protection(host: str, token: str | None, trust: Trust) -> None:
    """Whoever can add an engine gets clients' prompts and signed invitations."""
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not token and (trust.enabled or not is_loopback):
        why = f"{SECRET_VARIABLE} is set" if trust.enabled else f"{host!r} is not a loopback address"
        raise ValueError(f"{why}, so the admin port needs a token in {ADMIN_TOKEN_VARIABLE}")


class Admin:
    """The routes of the admin port."""

    def __init__(self, fleet: Fleet, session: aiohttp.ClientSession, token: str | None, status: Handler) -> None:
        self._fleet = fleet
        self._session = session
        self._token = token
        self.app = web.Application(middlewares=[self._guard])
        self.app.add_routes(
            [
                web.get("/instances", status),
                web.post("/instances/add", self._add),
                web.post("/instances/remove", self._remove),
                *(web.post(route, self._broadcast) for route in routes.BROADCAST),
            ]
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._token and not any(self._is_token(request, name) for name in ("Authorization", "X-Admin-Token")):
                message = f"Send the proxy's {ADMIN_TOKEN_VARIABLE} as 'Authorization: Bearer TOKEN'."
                raise ErrorReply.saying(401, message, {"WWW-Authenticate": "Bearer"})
            if not self._token and "Origin" in request.headers:  # Any web page can make a browser post to loopback.
                raise ErrorReply.saying(403, "Without a token, the admin port does not serve browsers.")
            return await handler(request)
        except ErrorReply as error:
            return error.response()

    def _is_token(self, request: web.Request, header: str) -> bool:
        given = request.headers.get(header, "").removeprefix("Bearer ")
        return bool(self._token) and hmac.compare_digest(os.fsencode(given), os.fsencode(self._token or ""))

    async def _add(self, request: web.Request) -> web.Response:
        role, urls = await _read_change(request)
        if len({*urls, *(engine.url for engine in self._fleet.members(role))}) > MAX_ENGINES:
            raise ErrorReply.saying(400, f"The proxy takes at most {MAX_ENGINES} {role} engines.")
        for url in urls:
            self._fleet.add(role, url)
        return self._changed(f"Added {len(urls)} {role} engines. Each gets requests once it is healthy.")

    async def _remove(self, request: web.Request) -> web.Response:
        role, urls = await _read_change(request)
        for engine in [self._removable(role, url) for url in urls]:  # All are checked before any is removed.
            self._fleet.remove(engine)
        return self._changed(f"Removed {len(urls)} {role} engines. GET /instances lists each until it has drained.")

    def _removable(self, role: Role, url: URL) -> EngineInstance:
        if (engine := self._fleet.find(role, url)) is None:
            raise ErrorReply.saying(404, f"{url} is not a {role} engine of this proxy.")
        if names := engine.sources - {BY_ADDRESS}:
            raise ErrorReply.saying(409, f"The {engine} stays for as long as {min(names)} lists it.")
        return engine

    def _changed(self, message: str) -> web.Response:
        current = {
            f"current_{role}_instances": [e.address.removeprefix("http://") for e in self._fleet.members(role)]
            for role in ROLES
        }
        return web.json_response({"message": message, **current})

    async def _broadcast(self, request: web.Request) -> web.Response:
        body, headers = await request.read(), {"Content-Type": "application/json"}
        if "Authorization" in request.headers and not self._is_token(request, "Authorization"):
            headers["Authorization"] = request.headers["Authorization"]  # The engines' API key.

        async def send(engine: EngineInstance) -> dict[str, Any]:
            url = engine.address + request.rel_url.raw_path_qs
            try:
                async with (
                    engine.upstream_request(),
                    self._session.post(url, data=body, headers=headers, allow_redirects=False) as answer,
                ):
                    status, text = answer.status, await answer.text(errors="replace")
            except EngineLost as error:
                status, text = error.status, str(error)
            ok = status == 200 and text != '{"success":false}'  # vLLM's answer if blocks are in use.
            return {"type": engine.role, "url": engine.address, "ok": ok, "status": status, "body": text}

        if request.path == routes.RESET_PREFIX_CACHE:
            for engine in self._fleet.engines:
                engine.prompts.clear()
        engines = {engine.url: engine for engine in self._fleet.engines}.values()  # One may have both roles.
        with self._fleet.using(*engines):
            results = await asyncio.gather(*map(send, engines))
        return web.json_response({"results": results}, status=200 if all(each["ok"] for each in results) else 502)


async def _read_change(request: web.Request) -> tuple[Role, list[URL]]:
    try:
        change = msgspec.json.decode(await request.read(), type=_Change)
        texts = [change.instances] if isinstance(change.instances, str) else change.instances
        return change.type, list(dict.fromkeys(map(parse_engine_url, texts)))
    except (ValueError, RecursionError) as error:
        example = '{"type": "decode", "instances": ["10.0.0.5:8000"]}'
        raise ErrorReply.saying(400, f"The body must be like {example}: {error}") from None
