"""An engine's HTTP calls to our proxy or to a metaserver. They run on a thread of their own."""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, Literal

import aiohttp
import msgspec

from vllm_ascend_kv.metrics import Failure
from vllm_ascend_kv.rendezvous.tickets import CALLBACK_HOLD_SECONDS, Pairing, Registration, Setback, Ticket

logger = logging.getLogger("vllm.ascend_kv")

MAX_REPLY_BYTES = 1 << 16
# A metaserver answers when the prefill has ended. P's `Hello` may still be on its way then, so D waits this long.
HELLO_GRACE_SECONDS = 2.0


class CallbackClient:
    """Makes a scheduler's HTTP calls in the background.

    Any other thread may call the public methods, and only `close` blocks. The functions that they are given run on the
    client's own thread, so those must take whatever lock they need.
    """

    def __init__(self, lease_seconds: float, patience_seconds: float) -> None:
        self._lease, self._patience = lease_seconds, patience_seconds
        self._loop = asyncio.new_event_loop()
        self._session: aiohttp.ClientSession | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kv-callbacks", daemon=True)
        self._thread.start()

    def register(
        self,
        url: str,
        role: Literal["prefill", "decode"],
        ticket: Ticket,
        answered: Callable[[Pairing | Failure], None],
        pending: Callable[[], None] = lambda: None,
    ) -> None:
        """Post a `Registration` to our proxy until it is answered, and give the outcome to `answered`.

        `pending` is called each time that the proxy says to go on waiting.
        """

        async def run() -> None:
            registration = Registration(secrets.token_hex(8), role, ticket)
            deadline = time.monotonic() + self._patience
            while True:
                asked = time.monotonic()
                reply = await self._post(url, registration, CALLBACK_HOLD_SECONDS + self._lease)
                if reply is not None or asked > deadline:
                    break
                pending()
                await asyncio.sleep(asked + 1 - time.monotonic())  # Only a faulty proxy answers so soon.
            try:
                outcome = msgspec.json.decode(reply, type=Pairing) if isinstance(reply, bytes) else reply
            except (ValueError, RecursionError, msgspec.MsgspecError) as error:
                outcome = Failure("bad_message", f"the proxy's answer is wrong: {error}")
            answered(outcome or Failure("timeout", "the proxy never paired this request with the other engine's"))

        self._spawn(run(), answered)

    def report(self, url: str, setback: Setback) -> None:
        """Tell our proxy, whose callback is at `url`. Nothing depends on its answer."""

        async def run() -> None:
            await self._post(f"{url}/setback", setback, self._lease)

        self._spawn(run(), lambda _: None)

    def ask_metaserver(self, url: str, params: dict[str, Any], ended: Callable[[Failure | None], None]) -> None:
        """Have a metaserver send the request to P with `params`. `ended` gets None if it says that P has finished."""

        async def run() -> None:
            reply = await self._post(url, params, self._patience)
            await asyncio.sleep(0 if isinstance(reply, Failure) else HELLO_GRACE_SECONDS)
            ended(reply if isinstance(reply, Failure) else None)

        self._spawn(run(), ended)

    async def _post(self, url: str, body: msgspec.Struct | dict[str, Any], seconds: float) -> bytes | Failure | None:
        """The reply's body, or None for 202."""
        # Servers drop idle connections after as little as 5 s, and a POST that meets such a one is lost.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4), cookie_jar=aiohttp.DummyCookieJar()
        )
        try:
            async with self._session.post(
                url,
                data=msgspec.json.encode(body),
                headers={"Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(total=seconds, connect=self._lease),
                allow_redirects=False,
            ) as response:
                reply = b""
                while len(reply) < MAX_REPLY_BYTES and (more := await response.content.read(MAX_REPLY_BYTES)):
                    reply += more
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return Failure("router", f"no answer from the proxy: {type(error).__name__} {error}")
        if response.status >= 300:
            return Failure("router", f"the proxy answered {response.status}: {reply[:300].decode(errors='replace')}")
        return None if response.status == 202 else reply

    def _spawn(self, call: Coroutine[Any, Any, None], failed: Callable[[Failure], None]) -> None:
        def start() -> None:
            task = self._loop.create_task(call)
            self._tasks.add(task)
            task.add_done_callback(finished)

        def finished(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                logger.error("A KV callback failed", exc_info=task.exception())
                failed(Failure("internal", repr(task.exception())))

        self._loop.call_soon_threadsafe(start)

    def close(self) -> None:
        async def stop() -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._session:
                await self._session.close()

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
