"""Lists the control addresses of this host's engines in a folder, where `ascend-kv status` finds them."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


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
    """The control addresses of this user's running engines. Removes the entries of processes that have ended."""
    addresses = []
    for entry in sorted(_folder().glob("*@*")):
        process, _, address = entry.name.partition("@")
        if Path("/proc", process).exists():
            addresses.append(address)
        else:
            entry.unlink(missing_ok=True)
    return addresses
