"""A stand-in for the `TransferEngine` of Mooncake's NPU build."""

import os
import threading
from contextlib import nullcontext

import torch

from tests.support.transport.remote_memory import Connection, Exporter, covers, in_thread, mode_selected_by

ATTEMPTS = 2
DRIVER_HAS_HIXL_CS = True


class TransferEngine:
    """Moves real bytes over a socket, by the Ascend build's rules for memory, link modes, locks and timeouts."""

    def initialize(self, host, metadata, protocol, device_name):
        torch.npu.require_device("TransferEngine.initialize")
        assert (metadata, protocol, device_name) == ("P2PHANDSHAKE", "ascend", "")
        # Of the releases' defaults, each is the more troublesome: 0.3.13's mode, and 0.3.11's AUTO_CONNECT.
        self.mode = mode_selected_by(os.environ.get("ASCEND_LOCAL_COMM_RES", '{"version":"1.3"}'))
        if self.mode == "hixl_cs" and not DRIVER_HAS_HIXL_CS:
            return -1
        self._auto_connect = os.environ.get("ASCEND_AUTO_CONNECT") == "1"
        self.timeout = int(os.environ.get("ASCEND_TRANSFER_TIMEOUT", 10_000)) / 1000
        self.wait_seconds = max(5, int(os.environ.get("MC_TRANSFER_TIMEOUT", 30)))
        self._connect_timeout = int(os.environ.get("ASCEND_CONNECT_TIMEOUT", 10_000)) / 1000
        self._pool = threading.Semaphore(min(16, int(os.environ.get("ASCEND_THREAD_POOL_SIZE", 8))))
        self._connect_lock = threading.Lock()
        self.awaited = set()  # The peers for which a thread of the pool has needed a connection.
        self._exporter, self._connections = Exporter(host, greeting=self.mode.encode), {}
        self.ranges = self._exporter.ranges
        return 0

    def get_rpc_port(self):
        return self._exporter.port

    def register_memory(self, address, size):
        torch.npu.require_device("register_memory")
        if self._connections:
            torch.npu.violate("register_memory: regions are unreachable after the first connection")
        overlaps = any(address < start + length and start < address + size for start, length in self.ranges.items())
        if address % (2 << 20) or len(self.ranges) >= 256 or overlaps:
            return -7
        self.ranges[address] = size
        return 0

    def unregister_memory(self, address):
        torch.npu.require_device("unregister_memory")
        while self._connections:  # As vllm-ascend's source says of this call.
            self._connections.popitem()[1].close()
        return 0 if self.ranges.pop(address, None) else -3

    def send_probe(self, name):
        try:
            self._connect(name, self._connect_timeout).close()
        except OSError:
            return -1
        return 0

    def batch_transfer_sync_read(self, name, targets, sources, lengths):
        torch.npu.require_device("batch_transfer_sync_read")
        if not all(covers(self.ranges, *run) for run in zip(targets, lengths, strict=True)):
            torch.npu.violate("batch_transfer_sync_read: a target is not registered")
        if not lengths:
            return 0
        runs = list(zip(sources, targets, lengths, strict=True))
        try:
            return in_thread(lambda: self._transfer(name, runs)).result(self.wait_seconds)
        except TimeoutError:  # This ends only the wait.
            return -1

    def _transfer(self, name, runs):
        with self._pool:
            for _ in range(ATTEMPTS):
                try:
                    self._connection_to(name).read(runs, self.timeout)
                except OSError:
                    self._connections.pop(name, None)
                else:
                    return 0
        return -1

    def _connection_to(self, name):
        """Without AUTO_CONNECT every transfer takes one lock. With it, first contacts do, in the mode comm."""
        if self._auto_connect and (connection := self._connections.get(name)):
            return connection
        self.awaited.add(name)
        with nullcontext() if self._auto_connect and self.mode == "hixl_cs" else self._connect_lock:
            if (connection := self._connections.get(name)) is None:
                connection = self._connect(name, self.timeout if self._auto_connect else self._connect_timeout)
                if connection.greeting != self.mode.encode():
                    connection.close()
                    raise ConnectionError("the link modes differ")
                self._connections[name] = connection
            return connection

    def _connect(self, name, timeout):
        host, port = name.split(":")
        return Connection(host, int(port), timeout)
