"""A router for each peer's protocol, on the same libraries as our proxy. It only sends the requests to P and D.

Usage: python -m benchmarks.compare.routers PROTOCOL HOST:PORT PREFILL_URL DECODE_URL PARAMS_JSON
"""

import asyncio
import sys
import uuid

import aiohttp
import msgspec
import uvloop
from aiohttp import web

ROUTE = "/v1/completions"
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
DECODE = {"do_remote_decode": False, "do_remote_prefill": True}


class Router:
    """A minimal router before one P and one D. `protocol` names the method that orders the two requests."""

    def __init__(self, protocol, address, prefill_url, decode_url, params):
        self._protocol, self._address = getattr(self, protocol), address
        self._prefill_url, self._decode_url, self._params = prefill_url, decode_url, msgspec.json.decode(params)
        self._bodies = {}

    async def decode_first(self, request, body, request_id):
        """vllm-ascend's layerwise connector: D takes blocks and posts them to a metaserver, which then calls P."""
        self._bodies[f"cmpl-{request_id}-0"] = body, request_id
        params = {**DECODE, "metaserver": f"http://{self._address}/v1/metaserver"}
        return await self._decode(request, body, request_id, params)

    async def both_at_once(self, request, body, request_id):
        """vLLM's Mooncake connector, and NIXL's push mode. D is told where P is."""
        prefill = self._prefill(body, request_id, {**PREFILL, "transfer_id": request_id})
        decode = self._decode(request, body, request_id, {**DECODE, "transfer_id": request_id, **self._params})
        return (await asyncio.gather(prefill, decode))[1]

    async def prefill_first(self, request, body, request_id):
        """NIXL's pull mode: P's reply tells D where the KV is."""
        reply = await self._prefill(body, request_id, PREFILL)
        return await self._decode(request, body, request_id, reply["kv_transfer_params"])

    async def _metaserver(self, request):
        params = msgspec.json.decode(await request.read())
        await self._prefill(*self._bodies.pop(params["request_id"]), params)
        return web.json_response(None)

    async def _prefill(self, body, request_id, params):
        body = {**body, "max_tokens": 1, "stream": False, "stream_options": None}
        async with self._post(self._prefill_url, body, request_id, params) as reply:
            return msgspec.json.decode(await reply.read())

    async def _decode(self, request, body, request_id, params):
        async with self._post(self._decode_url, body, request_id, params) as reply:
            response = web.StreamResponse(headers={"Content-Type": reply.headers["Content-Type"]})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
        return response

    def _post(self, url, body, request_id, params):
        data = msgspec.json.encode({**body, "kv_transfer_params": params})
        headers = {"Content-Type": "application/json", "X-Request-Id": request_id}
        return self._session.post(url + ROUTE, data=data, headers=headers, raise_for_status=True)

    async def _complete(self, request):
        body = msgspec.json.decode(await request.read(), type=dict[str, msgspec.Raw])
        return await self._protocol(request, body, uuid.uuid4().hex)

    async def serve(self):
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)  # vLLM drops idle connections after 5 s.
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        app = web.Application(client_max_size=2**26)
        app.add_routes([web.post(ROUTE, self._complete), web.post("/v1/metaserver", self._metaserver)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        host, _, port = self._address.rpartition(":")
        await web.TCPSite(runner, host, int(port)).start()
        print("Serving", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # It closes however the benchmark ends.
        await self._session.close()


if __name__ == "__main__":
    uvloop.run(Router(*sys.argv[1:]).serve())
