"""Tells dead and frozen engines from slow ones.

No probe passes through an engine's step loop, so a long prefill or a deep queue delays none of them.
"""

import asyncio
import errno
import itertools
import math
import time
from collections.abc import Callable

import aiohttp

from vllm_ascend_kv.proxy.engines import EngineInstance, Health
from vllm_ascend_kv.proxy.identification import identify

PROBE_INTERVAL_SECONDS = 1.0
OVERDUE_SECONDS = 1.0  # Other engines are preferred while a probe takes longer.
SILENCE_SECONDS = 12.0
LAST_WORDS_SECONDS = 3.0  # How long a server whose scheduler has gone may take to send the rest of its answers.
# A healthy engine's set-up is read again this often, as its address may come to lead to another without a failed probe.
PROBES_PER_IDENTIFICATION = 30

# These mean that the host is gone, and its open requests with it. Other failures to connect prove no such thing:
# running out of file descriptors is even the proxy's own fault.
_UNREACHABLE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ETIMEDOUT)
_REFUSES = "it refuses connections"
_HANGS_UP = "it closes connections unanswered"  # As a port forwarder does in front of an engine that refuses them.


async def watch(engine: EngineInstance, session: aiohttp.ClientSession, identified_anew: Callable[[], None]) -> None:
    """Probes one engine until cancelled. Calls `identified_anew` each time that it has read the engine's set-up."""
    alive_at = time.monotonic()
    for probe in itertools.count():
        identified = engine.health in (Health.UP, Health.MISCONFIGURED) and probe % PROBES_PER_IDENTIFICATION
        began, addresses = time.monotonic(), list(engine.schedulers)
        schedulers = asyncio.gather(*(_scheduler_is_frozen(engine, address) for address in addresses))
        (health, trouble), frozen = await asyncio.gather(_probe_server(engine, session), schedulers)
        if health is Health.UP and any(frozen):
            health, trouble = Health.STUCK, f"its scheduler was silent for {SILENCE_SECONDS:g} s"
        elif health is not Health.UP:
            for address in itertools.compress(addresses, frozen):
                del engine.schedulers[address]  # It may come back at other addresses.
        now = time.monotonic()
        # After SIGTERM, vLLM 0.23 refuses or ignores connections while its scheduler finishes the open requests.
        # vLLM 0.35 refuses them once its scheduler has gone, and never ends the requests that are still open.
        if trouble not in (_REFUSES, _HANGS_UP) or any(engine.schedulers.values()):
            alive_at = now
        if health is Health.STUCK:
            engine.give_up_requests(silent_since=(began + now) / 2)
        elif now > alive_at + LAST_WORDS_SECONDS:
            engine.give_up_requests(silent_since=now - LAST_WORDS_SECONDS)
        if health is not Health.UP:
            engine.set_health(health, trouble)
        elif not identified:
            await check_set_up(engine, session)
            identified_anew()
        await asyncio.sleep(PROBE_INTERVAL_SECONDS)


async def check_set_up(engine: EngineInstance, session: aiohttp.ClientSession) -> None:
    """Marks the engine as up if its /metrics can be read and shows no fault in its set-up."""
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            fault = await identify(engine, session)
    except (aiohttp.ClientError, TimeoutError) as error:
        if engine.health is Health.CLOSED:
            refused = getattr(error, "errno", None) == errno.ECONNREFUSED
            engine.set_health(Health.CLOSED, _REFUSES if refused else f"its /metrics cannot be read: {error!r}")
        return
    engine.set_health(Health.MISCONFIGURED if fault else Health.UP, fault)


async def _probe_server(engine: EngineInstance, session: aiohttp.ClientSession) -> tuple[Health, str]:
    engine.probe_due_at = time.monotonic() + OVERDUE_SECONDS
    try:
        async with asyncio.timeout(SILENCE_SECONDS), session.get(f"{engine.address}/health") as response:
            await response.read()
    except TimeoutError:
        return Health.STUCK, f"it was silent for {SILENCE_SECONDS:g} s"
    except aiohttp.ClientConnectorDNSError:
        return Health.CLOSED, "its name does not resolve"
    except aiohttp.ClientConnectorError as error:
        if error.errno in _UNREACHABLE:
            return Health.STUCK, str(error)
        return Health.CLOSED, _REFUSES if error.errno == errno.ECONNREFUSED else str(error)
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
        return Health.CLOSED, _HANGS_UP
    except aiohttp.ClientError as error:
        return Health.CLOSED, f"{type(error).__name__}: {error}"
    finally:
        engine.probe_due_at = math.inf
    if response.status == 200:
        return Health.UP, ""
    return Health.STUCK, f"/health answered HTTP {response.status}"


async def _scheduler_is_frozen(engine: EngineInstance, address: str) -> bool:
    """vLLM's /health stays 200 when only the scheduler's process freezes.

    ZeroMQ starts its handshake on every connection from a native thread, so silence from a socket that has answered
    before means a frozen process. Any other failure may be a restart or a firewall, and proves nothing.
    """
    host, _, port = address.rpartition(":")
    writer = None
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            await reader.readexactly(1)
        engine.schedulers[address] = True
    except (OSError, EOFError, ValueError, OverflowError) as error:
        if isinstance(error, TimeoutError) and engine.schedulers[address]:
            return True
        del engine.schedulers[address]
    finally:
        if writer:
            writer.close()
    return False
