"""Lists this host's engines and runs of `ascend-kv up` in a folder of the user's, where `ascend-kv status` finds them.

An entry's name is its process's id, a separator that tells its kind, and a label.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

_ENGINE, _DEPLOYMENT = "@", "+"


class LocalDeployment(msgspec.Struct):
    """A running `ascend-kv up`."""

    url: str
    secret: str  # The one that `up` made up. Empty if the user gave one, which is never written down.


def listed(address: str) -> contextlib.AbstractContextManager[None]:
    """List this engine while the context lasts. An engine that cannot be listed still serves."""
    return _entry(_ENGINE, address, b"")


def listed_deployment(deployment: LocalDeployment) -> contextlib.AbstractContextManager[None]:
    return _entry(_DEPLOYMENT, "up", msgspec.json.encode(deployment))


def local_engines() -> list[str]:
    """The control addresses of this user's running engines."""
    return [address for _, address, _ in _entries(_ENGINE)]


def local_deployments() -> dict[int, LocalDeployment]:
    """By the id of the process of `up`."""
    found = {}
    for process, _, path in _entries(_DEPLOYMENT):
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # It is just ending or starting.
            found[process] = msgspec.json.decode(path.read_bytes(), type=LocalDeployment)
    return found


def hidden_secret(address: str) -> str:
    """The secret that `up` made up for the engine at this control address. Empty for any other engine."""
    with contextlib.suppress(OSError):
        deployments = local_deployments()
        process = next((process for process, label, _ in _entries(_ENGINE) if label == address), 0)
        while process:
            if process in deployments:
                return deployments[process].secret
            process = _parent(process)
    return ""


def _parent(process: int) -> int:
    _state, parent, *_ = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
    return int(parent)


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"ascend-kv-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


@contextlib.contextmanager
def _entry(kind: str, label: str, content: bytes) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            _entries(kind)  # Clears what killed processes left.
            path = _folder() / f"{os.getpid()}{kind}{label}"
            path.touch(mode=0o600)
            undo.callback(path.unlink, missing_ok=True)
            path.write_bytes(content)
        yield


def _entries(kind: str) -> list[tuple[int, str, Path]]:
    """The process, the label and the file of each. Removes the entries of processes that have ended."""
    entries = []
    for path in sorted(_folder().iterdir()):
        if name := re.fullmatch(rf"(\d+){re.escape(kind)}(.*)", path.name):
            if Path("/proc", name[1]).exists():
                entries.append((int(name[1]), name[2], path))
            else:
                path.unlink(missing_ok=True)
    return entries
