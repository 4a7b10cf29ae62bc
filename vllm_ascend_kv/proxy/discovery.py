"""Keeps the fleet equal to the addresses of a DNS name, such as that of a headless Kubernetes service."""

import asyncio
import logging
import socket

from yarl import URL

from vllm_ascend_kv.proxy.engines import Health, Role, parse_engine_url
from vllm_ascend_kv.proxy.fleet import Fleet

logger = logging.getLogger(__name__)

DNS_SCHEME = "dns+http"
INTERVAL_SECONDS = 2.0


def parse_engine_source(text: str) -> URL:
    """An engine's URL, or with `dns+` ahead of it, one whose host stands for all its addresses."""
    url = parse_engine_url(text.removeprefix("dns+"))
    if not text.startswith("dns+"):
        return url
    if url.scheme != "http":
        raise ValueError(f"{text!r} cannot use HTTPS, since the proxy connects to addresses and not to the name")
    return url.with_port(url.port).with_scheme(DNS_SCHEME)


async def addresses_of(name: str) -> set[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return {str(address[0]) for *_, address in found}


async def follow(fleet: Fleet, role: Role, name: URL) -> None:
    """Adds the name's addresses as they appear, and drains those that vanish, until cancelled."""
    source, was_failing = str(name), False
    while True:
        try:
            urls = {name.with_scheme("http").with_host(host) for host in await addresses_of(name.raw_host or "")}
            was_failing = False
        except (OSError, ValueError) as error:
            if not was_failing:
                logger.warning("%s does not resolve: %s", name.host, error)
            was_failing = True
            # A service without pods looks like a name server's fault, so the engines that still answer are kept.
            urls = {e.url for e in fleet.members(role) if source in e.sources and e.health is Health.UP}
        for url in urls:
            fleet.add(role, url, source)
        for engine in fleet.members(role):
            if source in engine.sources and engine.url not in urls:
                fleet.remove(engine, source)
        await asyncio.sleep(INTERVAL_SECONDS)
