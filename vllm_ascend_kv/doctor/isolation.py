"""Runs a check in a process of its own. Vendor libraries can crash or hang, and the doctor must outlive them."""

import multiprocessing
import os
import pkgutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

CLOSE_SECONDS = 10.0


class CheckFailed(Exception):
    """An isolated check raised an exception, crashed or hung."""


@contextmanager
def isolated(timeout: float, check: str, *arguments: Any) -> Iterator[Any]:
    """Like `with check(*arguments)`, where `check` is "module:name" so that only the child imports it.

    An exception, a crash or a hang on entering it raises CheckFailed.
    """
    context = multiprocessing.get_context("spawn")
    pipe, child_end = context.Pipe()
    child = context.Process(target=_run, args=(child_end, check, arguments), daemon=True)
    child.start()
    child_end.close()
    answered = False
    try:
        if not (answered := pipe.poll(timeout)):
            raise CheckFailed(f"no result within {timeout:g} s")
        try:
            result = pipe.recv()
        except EOFError:
            child.join(CLOSE_SECONDS)
            raise CheckFailed(f"its process died with exit code {child.exitcode}") from None
        if isinstance(result, CheckFailed):
            raise result
        yield result
    finally:
        pipe.close()
        child.join(CLOSE_SECONDS if answered else 0)
        child.kill()
        child.join()


def _run(pipe: Connection, check: str, arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    os.dup2(2, 1)  # Libraries print, and the standard output is the report's.
    try:
        with pkgutil.resolve_name(check)(*arguments) as result:
            pipe.send(result)
            with suppress(EOFError):
                pipe.recv()  # Keeps the check's context open until the parent closes the pipe.
    except Exception as error:
        with suppress(OSError):
            pipe.send(CheckFailed(f"{type(error).__name__}: {error}"))
