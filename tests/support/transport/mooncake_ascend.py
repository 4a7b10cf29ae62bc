"""A stand-in for the `TransferEngine` of Mooncake's NPU build."""

import os

import torch

from tests.support.transport.remote_memory import Connection, Exporter, covers


class TransferEngine:
    """Moves real bytes over a socket, and enforces the Ascend build's rules for registered memory."""

    def initialize(self, host, metadata, protocol, device_name):
        torch.npu.require_device("TransferEngine.initialize")
        assert (metadata, protocol, device_name) == ("P2PHANDSHAKE", "ascend", "")
        self._timeout = int(os.environ.get("ASCEND_TRANSFER_TIMEOUT", 10_000)) / 1000
        self._exporter, self._connections = Exporter(host), {}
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
        return 0 if self.ranges.pop(address, None) else -3

    def send_probe(self, name):
        try:
            self._connect(name).close()
        except OSError:
            return -1
        return 0

    def batch_transfer_sync_read(self, name, targets, sources, lengths):
        torch.npu.require_device("batch_transfer_sync_read")
        if not all(covers(self.ranges, *run) for run in zip(targets, lengths, strict=True)):
            torch.npu.violate("batch_transfer_sync_read: a target is not registered")
        try:
            if name not in self._connections:
                self._connections[name] = self._connect(name)
            self._connections[name].read(list(zip(sources, targets, lengths, strict=True)), self._timeout)
        except OSError:
            self._connections.pop(name, None)
            return -1
        return 0

    def _connect(self, name):
        host, port = name.split(":")
        return Connection(host, int(port), self._timeout)
