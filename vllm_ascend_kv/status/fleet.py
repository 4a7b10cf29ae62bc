"""Reads a proxy's or an engine's state over HTTP, which needs no secret."""

import asyncio
from collections import Counter

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from yarl import URL

from vllm_ascend_kv.engine_info import INFO_METRIC
from vllm_ascend_kv.metrics import PREFIX

TIMEOUT_SECONDS = 5.0
_UNREADABLE = (ValueError, OverflowError, IndexError)  # What parsing and summing other text than ours can raise.
_TYPES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}


class StatusError(Exception):
    """A URL gave no usable answer. The message is for the user."""


class Tier(msgspec.Struct):
    """The tokens that one tier of an engine's store has handled since the engine started."""

    loaded_tokens: int
    saved_tokens: int
    dropped_tokens: int


class Store(msgspec.Struct):
    """One engine's store."""

    host_blocks: int
    pool_up: bool | None  # None if the engine does not say, as without a pool.
    host: Tier
    pool: Tier


class Counters(msgspec.Struct):
    """What an engine's /metrics says of its connectors, summed over its data-parallel ranks."""

    handoff_tokens: int
    held_blocks: int
    failures: dict[str, int]
    store: Store | None


class Engine(msgspec.Struct):
    """An entry of the proxy's /status, and what the engine itself adds."""

    url: str
    type: str
    state: str
    detail: str = ""
    open_requests: int = 0
    fingerprint: dict[str, str] | None = None
    schedulers: list[str] = []
    counters: Counters | None = None


class Fleet(msgspec.Struct):
    """A proxy's engines, or one engine by itself."""

    instances: list[Engine]
    open_requests: int


async def read_fleet(address: str) -> Fleet:
    url = _server_url(address)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        try:
            samples = await _read_metrics(session, url)
            if not any(sample.name.startswith(f"{PREFIX}proxy_") for sample in samples):
                engine = _lone_engine(url, samples)
                return Fleet([engine], engine.open_requests)
            fleet = msgspec.json.decode(await _get(session, f"{url}/status"), type=Fleet)
        except _UNREADABLE as error:
            raise StatusError(f"the answer of {url} cannot be read: {error}") from None
        await asyncio.gather(*(_add_counters(session, engine) for engine in fleet.instances))
        return fleet


def _server_url(address: str) -> str:
    try:
        url = URL(address)
    except ValueError as error:
        raise StatusError(f"{address!r} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise StatusError(f"{address!r} is not http://HOST:PORT")
    return str(url).rstrip("/").removesuffix("/v1")  # OpenAI's clients are given the URL with /v1.


async def _get(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), session.get(url, allow_redirects=False) as response:
            if response.status != 200:
                raise StatusError(f"{url} answered HTTP {response.status}")
            return await response.text(errors="replace")
    except TimeoutError:
        raise StatusError(f"{url} did not answer within {TIMEOUT_SECONDS:g} s") from None
    except aiohttp.ClientError as error:
        raise StatusError(f"{url} cannot be read: {error}") from None


async def _read_metrics(session: aiohttp.ClientSession, url: str) -> list[Sample]:
    text = await _get(session, f"{url}/metrics")
    lines = [line for line in text.splitlines() if line.startswith((PREFIX, "vllm:num_requests_"))]
    return [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]


async def _add_counters(session: aiohttp.ClientSession, engine: Engine) -> None:
    try:
        engine.counters = _counters(await _read_metrics(session, engine.url))
    except (StatusError, *_UNREADABLE) as error:
        engine.detail = engine.detail or str(error)  # The proxy's own reason comes first.


def _lone_engine(url: str, samples: list[Sample]) -> Engine:
    if not (counters := _counters(samples)):
        raise StatusError(f"{url} is no ascend-kv proxy, and no engine that exports our connectors' metrics")
    connectors = _connectors(samples)
    info = connectors.get("handoff") or connectors.get("store") or {}
    return Engine(
        url,
        _TYPES.get(info.get("role", ""), "unknown"),
        "up",
        open_requests=_total(samples, "vllm:num_requests_running") + _total(samples, "vllm:num_requests_waiting"),
        fingerprint=msgspec.json.decode(info.get("fingerprint", "{}"), type=dict[str, str]),
        counters=counters,
    )


def _connectors(samples: list[Sample]) -> dict[str, dict[str, str]]:
    return {sample.labels.get("connector", ""): sample.labels for sample in samples if sample.name == INFO_METRIC}


def _total(samples: list[Sample], name: str, **labels: str) -> int:
    return int(sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items()))


def _counters(samples: list[Sample]) -> Counters | None:
    if not any(sample.name == f"{PREFIX}tokens_total" for sample in samples):
        return None
    failures: Counter[str] = Counter()
    for sample in samples:
        if sample.name == f"{PREFIX}failures_total" and sample.value:
            failures[sample.labels.get("cause", "")] += int(sample.value)
    return Counters(
        _total(samples, f"{PREFIX}tokens_total", path="handoff"),
        _total(samples, f"{PREFIX}held_blocks"),
        dict(failures),
        _store(samples) if "store" in _connectors(samples) else None,
    )


def _store(samples: list[Sample]) -> Store:
    def tier(path: str) -> Tier:
        kinds = ("tokens", "saved_tokens", "dropped_tokens")
        return Tier(*(_total(samples, f"{PREFIX}{kind}_total", path=path) for kind in kinds))

    pool_up = [sample.value for sample in samples if sample.name == f"{PREFIX}pool_up"]
    return Store(_total(samples, f"{PREFIX}host_blocks"), all(pool_up) if pool_up else None, tier("host"), tier("pool"))
