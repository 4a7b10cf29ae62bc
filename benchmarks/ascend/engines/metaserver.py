"""The router of a layerwise hand-off, to which D posts what P is to be given with each request."""

import json
import socket

from benchmarks.ascend.engines.process import TooSlow


class Metaserver:
    """For one load. Like a real one, it answers only when the prefills have ended."""

    def __init__(self, requests):
        self._listener, self._callers = socket.create_server(("127.0.0.1", 0), backlog=requests), []
        self.urls = [f"http://127.0.0.1:{self._listener.getsockname()[1]}/{index}" for index in range(requests)]

    def collect(self, seconds):
        """What was posted to each of `urls`."""
        self._listener.settimeout(seconds)
        posted = {}
        while len(posted) < len(self.urls):
            try:
                self._callers.append(self._listener.accept()[0])
            except TimeoutError:
                raise TooSlow("D did not call the metaserver") from None
            with self._callers[-1].makefile("rb") as stream:
                index = int(stream.readline().split()[1][1:])
                headers = dict(line.lower().split(b":", 1) for line in iter(stream.readline, b"\r\n"))
                posted[index] = json.loads(stream.read(int(headers[b"content-length"])))
        return [posted[index] for index in sorted(posted)]

    def answer(self):
        for caller in self._callers:
            caller.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self._listener, *self._callers):
            each.close()
