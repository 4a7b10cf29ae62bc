"""A real Mooncake master and a segment's owner, each a process that tests can freeze, kill and restart."""

import importlib.util
import ipaddress
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

from harness.serving.engines import free_port
from harness.serving.processes import Command, wait_until
from vllm_ascend_kv.store.pool.served_names import NOTE_PREFIX

# Mooncake names a lender by its host and one of 2,000 ports, and a process remembers what a name led to for good.
# Among many pools, a later owner would get a dead one's name. So each has a loopback address of its own.
_owner_hosts = ipaddress.ip_network("127.1.0.0/16").hosts()


def store_config(role="both", connector="AscendKVStoreConnector", **options):
    return {"kv_connector": connector, "kv_role": f"kv_{role}", "kv_connector_extra_config": options}


def patient_config(master, role="both", **options):
    """Its deadlines are long, so that a busy machine causes no miss."""
    patient = {"lookup_seconds": 20, "fetch_seconds": 20, "host_size": "64MiB"}
    return store_config(role, **{"master": master, **patient, **options})


class PoolCommand(Command):
    """`ascend-kv pool` on loopback. A `with` block begins once it is ready."""

    def __init__(self, *flags, env=None):
        port, self.metrics_port = free_port(), free_port()
        self.address = f"127.0.0.1:{port}"
        flags = ("--port", port, "--metrics-port", self.metrics_port, *flags)
        super().__init__(sys.executable, "-m", "vllm_ascend_kv.cli", "pool", *map(str, flags), env=env)

    def __enter__(self):
        try:
            self.wait_for_output("The pool is ready")
        except BaseException:
            self.__exit__()
            raise
        return self


class PoolServers:
    """A Mooncake master and the owner of a segment, as processes on loopback.

    With `started=False` the address is chosen, but nothing listens there until `start`.
    """

    def __init__(self, size="256MB", master_flags=(), started=True):
        self._size, self._master_flags = size, master_flags
        self._port, self.metrics_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.master = self.owner = None
        if started:
            self.start()

    def config(self, role="both", **options):
        return patient_config(self.address, role, **options)

    def start(self):
        self.start_master()
        self.start_owner()

    def start_master(self):
        self.master = _run(
            "mooncake_master",
            *("--rpc_address=127.0.0.1", f"--rpc_port={self._port}", "--rpc_thread_num=2"),
            "--undefok=metrics_host",  # Mooncake has that flag from 0.3.13.
            *("--metrics_host=127.0.0.1", f"--metrics_port={self.metrics_port}", *self._master_flags),
        )
        wait_until(lambda: self._read("metrics"))

    def start_owner(self):
        before = set(self.segments())
        self.owner = _run(
            "mooncake_client",
            *(
                f"--host={next(_owner_hosts)}",
                f"--port={free_port()}",
                "--metadata_server=P2PHANDSHAKE",
                "--protocol=tcp",
            ),
            *(f"--master_server_address={self.address}", f"--global_segment_size={self._size}"),
        )
        wait_until(lambda: set(self.segments()) - before)

    def segments(self):
        return self._read("get_all_segments").split()

    def names(self):
        """The keys, except for the notes of served names."""
        return [name for name in self._read("get_all_keys").split() if not name.startswith(NOTE_PREFIX)]

    def _read(self, route):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.metrics_port}/{route}", timeout=30) as response:
                return response.read().decode()
        except OSError:
            return ""

    def client(self):
        """A plain Mooncake client, to look at objects and to damage them."""
        from mooncake.store import MooncakeDistributedStore

        client = MooncakeDistributedStore()
        assert client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 << 20, "tcp", "", self.address) == 0
        return client

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in filter(None, (self.owner, self.master)):
            kill(process)


def kill(process):
    process.send_signal(signal.SIGKILL)
    process.wait()


def _run(program, *flags):
    """Not through the wheel's launcher: in 0.3.11 the program is its child, which our signals would miss."""
    path = Path(importlib.util.find_spec("mooncake").origin).with_name(program)
    if not os.access(path, os.X_OK):
        path.chmod(0o755)
    return subprocess.Popen([path, *flags], stderr=subprocess.DEVNULL)
