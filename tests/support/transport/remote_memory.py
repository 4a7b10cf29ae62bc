"""One-sided reads over a socket, for the stand-ins of Ascend's libraries."""

import ctypes
import json
import os
import socket
import struct
import threading
from concurrent.futures import Future
from contextlib import suppress

_RUN = struct.Struct("qq")


def memory_at(address, length):
    return memoryview((ctypes.c_char * length).from_address(address)).cast("B")


def card_retry_seconds():
    """How long an NPU's network card goes on trying: a first try and the retries, each with the same timeout."""
    tries = int(os.environ.get("HCCL_RDMA_RETRY_CNT", "7")) + 1
    return 4.096e-6 * 2 ** int(os.environ.get("HCCL_RDMA_TIMEOUT", "20")) * tries


def mode_selected_by(local_comm_res):
    return "hixl_cs" if json.loads(local_comm_res or "{}").get("version") == "1.3" else "comm"


def in_thread(call):
    future = Future()

    def run():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Exporter:
    """Serves the ranges that were registered when a connection was made, as a link on Ascend does."""

    def __init__(self, host, port=0, greeting=lambda: b""):
        self.ranges = {}
        self._greeting = greeting
        self._listener = socket.create_server((host, port))
        self.port = self._listener.getsockname()[1]
        in_thread(self._accept)

    def _accept(self):
        while True:
            connection, _ = self._listener.accept()
            in_thread(lambda connection=connection: self._serve(connection, dict(self.ranges)))

    def _serve(self, connection, ranges):
        with connection, connection.makefile("rb") as requests:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            greeting = self._greeting()
            connection.sendall(_RUN.pack(0, len(greeting)) + greeting)
            while request := requests.read(_RUN.size):
                address, length = _RUN.unpack(request)
                if not covers({start: ranges[start] for start in ranges.keys() & self.ranges}, address, length):
                    return
                connection.sendall(memory_at(address, length))

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def covers(ranges, address, length):
    return any(start <= address and address + length <= start + size for start, size in ranges.items())


class Connection:
    """Reads ranges of memory from an `Exporter`."""

    def __init__(self, host, port, timeout):
        self._socket = socket.create_connection((host, port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            if not (header := self._socket.recv(_RUN.size, socket.MSG_WAITALL)):
                raise ConnectionError("the peer closed the connection")
        except OSError:
            self._socket.close()
            raise
        _, length = _RUN.unpack(header)
        self._socket.settimeout(None)
        self.greeting = self._socket.recv(length, socket.MSG_WAITALL) if length else b""
        self._one_read = threading.Lock()  # Ranks in one process share an engine, and so a connection.

    def read(self, runs, timeout):
        """A timeout cancels nothing: the bytes may go on landing for almost as long as the card retries."""
        try:
            with self._one_read:
                in_thread(lambda: self._read(runs)).result(timeout)
        except TimeoutError:
            timer = threading.Timer(0.9 * card_retry_seconds(), self.close)
            timer.daemon = True
            timer.start()
            raise

    def _read(self, runs):
        for source, target, length in runs:
            self._socket.sendall(_RUN.pack(source, length))
            rest = memory_at(target, length)
            while rest:
                if not (count := self._socket.recv_into(rest)):
                    raise ConnectionError("the peer closed the connection")
                rest = rest[count:]

    def close(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
