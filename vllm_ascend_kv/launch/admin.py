"""Calls the admin port of the proxy that `up` runs."""

import contextlib
import http.client
from dataclasses import dataclass, field
from typing import Any

import msgspec

from vllm_ascend_kv.launch.supervisor import Service


class Instance(msgspec.Struct):
    """An engine, as the proxy lists it."""

    url: str
    state: str
    detail: str = ""


class _Listing(msgspec.Struct):
    """The answer to `GET /instances`."""

    instances: list[Instance]


@dataclass(frozen=True)
class ProxyAdmin:
    """Each call raises `ConnectionError` if the proxy does not carry it out, as while it restarts."""

    port: int
    token: str = field(repr=False)

    def instances(self) -> dict[str, Instance]:
        """By URL."""
        listing = msgspec.json.decode(self._call("GET", "/instances"), type=_Listing)
        return {instance.url: instance for instance in listing.instances}

    def add(self, engine: Service) -> None:
        self._call("POST", "/instances/add", {"type": engine.role, "instances": engine.url})

    def remove(self, engine: Service) -> None:
        self._call("POST", "/instances/remove", {"type": engine.role, "instances": engine.url})

    def _call(self, method: str, route: str, body: Any = None) -> bytes:
        headers = {"Authorization": f"Bearer {self.token}".encode(), "Content-Type": b"application/json"}
        try:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
                connection.request(method, route, body and msgspec.json.encode(body), headers)
                response = connection.getresponse()
                answer = response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ConnectionError(f"{method} {route} failed: {type(error).__name__}") from None
        if response.status != 200:
            raise ConnectionError(f"{method} {route} answered HTTP {response.status}")
        return answer
