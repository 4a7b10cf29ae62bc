"""A real etcd of one member, on loopback."""

import tempfile
import urllib.request
from pathlib import Path

from harness.serving.engines import free_port
from harness.serving.processes import Command, wait_until

PROGRAM = Path(__file__).parents[2] / ".venv/etcd/bin/etcd"


class Etcd(Command):
    """Clients reach it at `address`. Mooncake's client can use only one etcd in the life of a process."""

    def __init__(self):
        assert PROGRAM.exists(), "run `make .venv/.etcd`"
        self.address = f"127.0.0.1:{free_port()}"
        self._data = tempfile.TemporaryDirectory()
        client, peer = f"http://{self.address}", f"http://127.0.0.1:{free_port()}"
        super().__init__(
            *(PROGRAM, f"--data-dir={self._data.name}", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            env={"ETCD_UNSUPPORTED_ARCH": "arm64"},  # etcd 3.4 needs it on Arm, and ignores it elsewhere.
        )

    def _is_healthy(self):
        try:
            with urllib.request.urlopen(f"http://{self.address}/health", timeout=30):
                return True
        except OSError:
            return False

    def __enter__(self):
        wait_until(self._is_healthy)
        return self

    def __exit__(self, *_):
        super().__exit__()
        self._data.cleanup()
