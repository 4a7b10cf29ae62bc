"""How `ascend-kv status` finds the engines of this host, and asks one what it holds."""

import contextlib
import os
import queue
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_ascend_kv.handoff.messages import AskStatus, Message, Status
from vllm_ascend_kv.transport.channel import Channel, Peer, split_address
from vllm_ascend_kv.trust import Trust


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"ascend-kv-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


@contextlib.contextmanager
def listed(address: str) -> Iterator[None]:
    """List this engine while the context lasts. An engine that cannot be listed still serves."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            local_engines()  # Clears what killed engines left.
            entry = _folder() / f"{os.getpid()}@{address}"
            entry.touch()
            undo.callback(entry.unlink, missing_ok=True)
        yield


def local_engines() -> list[str]:
    addresses = []
    for entry in sorted(_folder().glob("*@*")):
        process, _, address = entry.name.partition("@")
        if Path("/proc", process).exists():
            addresses.append(address)
        else:
            entry.unlink(missing_ok=True)
    return addresses


def ask_status(address: str, seconds: float = 3.0) -> Status:
    host, port = split_address(address)
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # Sends nothing. It only picks the address from which the engine is reached.
        own_host = probe.getsockname()[0]
    answers: queue.Queue[Status] = queue.Queue()
    with contextlib.closing(Channel(Message, own_host, None, Trust.from_environment())) as channel:
        channel.start(lambda _, message: answers.put(message) if isinstance(message, Status) else None)
        channel.send(Peer(address), AskStatus())
        try:
            return answers.get(timeout=seconds)
        except queue.Empty:
            raise TimeoutError(f"{address} did not answer; is ASCEND_KV_SECRET the same as the engine's?") from None
