"""A request to one engine, as a task whose failure names that engine."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import aiohttp

from vllm_ascend_kv.proxy.engines import EngineInstance
from vllm_ascend_kv.proxy.errors import EngineLost, ErrorReply

T = TypeVar("T")


class UpstreamFailed(Exception):
    """The request to one engine failed: the engine was lost, or it answered with an error."""

    def __init__(self, engine: EngineInstance, cause: EngineLost | ErrorReply) -> None:
        self.engine = engine
        self.cause = cause
        self.accomplice: EngineInstance | None = None  # The P of a failed load, which may be either side's fault.

    def __str__(self) -> str:
        return str(self.cause) if isinstance(self.cause, EngineLost) else f"{self.engine} answered {self.cause}"

    @property
    def summary(self) -> str:
        """What other clients may be told. An error's body can quote the request."""
        return str(self) if isinstance(self.cause, EngineLost) else f"{self.engine} answered HTTP {self.cause.status}"

    @property
    def may_be_a_crash(self) -> bool:
        """An engine that dies of a request hangs up or, if only its core has died, answers 5xx."""
        return self.cause.hung_up if isinstance(self.cause, EngineLost) else self.accomplice is None

    @property
    def may_be_a_failed_load(self) -> bool:
        """vLLM reports one as a bare 500, or on the Responses API by breaking its stream off."""
        is_broken_off = isinstance(self.cause.__cause__, aiohttp.ClientPayloadError)
        is_error = isinstance(self.cause, ErrorReply) and self.cause.status >= 500
        return self.engine.role == "decode" and (is_error or is_broken_off)

    def reply(self) -> ErrorReply:
        return self.cause if isinstance(self.cause, ErrorReply) else ErrorReply.saying(self.cause.status, f"The {self}")


def start_upstream(engine: EngineInstance, load: int, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """`load` counts against the engine from now, so that a burst of requests spreads out, until the task ends."""

    async def run() -> T:
        try:
            return await work
        except (EngineLost, ErrorReply) as cause:
            raise UpstreamFailed(engine, cause) from cause

    def finished(task: asyncio.Task[T]) -> None:
        engine.load -= load
        work.close()  # A task that is cancelled before it starts never awaits it.
        succeeded(task)  # Retrieves the exception, or asyncio would log it for a task that nobody awaits.

    engine.load += load
    task = asyncio.create_task(run())
    task.add_done_callback(finished)
    return task


def succeeded(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None
