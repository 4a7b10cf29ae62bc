"""Tells dead and frozen engines from slow ones.

No probe passes through an engine's step loop, so a long prefill or a deep queue delays none of them.
"""

import asyncio
import errno

import aiohttp

from vllm_ascend_kv.proxy.engines import Engine, Health

PROBE_INTERVAL_SECONDS = 1.0
SILENCE_SECONDS = 12.0

# Other failures to connect say nothing about open requests. Running out of descriptors is even our own fault.
_UNREACHABLE = (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ETIMEDOUT)


async def watch(engine: Engine, session: aiohttp.ClientSession) -> None:
    while True:
        schedulers = asyncio.gather(*(_scheduler_is_frozen(engine, address) for address in engine.schedulers))
        (health, trouble), frozen = await asyncio.gather(_probe_server(engine, session), schedulers)
        if health is Health.UP and any(frozen):
            health, trouble = Health.STUCK, f"its scheduler was silent for {SILENCE_SECONDS:g} s"
        elif health is not Health.UP:
            engine.schedulers.clear()  # It may come back at other addresses.
        engine.set_health(health, trouble)
        await asyncio.sleep(PROBE_INTERVAL_SECONDS)


async def _probe_server(engine: Engine, session: aiohttp.ClientSession) -> tuple[Health, str]:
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
        return Health.CLOSED, "it refuses connections" if error.errno == errno.ECONNREFUSED else str(error)
    except aiohttp.ClientError as error:
        return Health.CLOSED, f"{type(error).__name__}: {error}"
    if response.status == 200:
        return Health.UP, ""
    return Health.STUCK, f"/health answered HTTP {response.status}"


async def _scheduler_is_frozen(engine: Engine, address: str) -> bool:
    """vLLM's /health stays 200 when only the scheduler's process freezes.

    ZeroMQ greets every connection from a native thread, so silence from a socket that once greeted means a frozen
    process. Any other failure may be a restart or a firewall, and proves nothing.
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
