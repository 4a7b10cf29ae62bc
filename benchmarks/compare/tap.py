"""A relay in front of P, which times the request to P on the client's clock, alike for every contender."""

import contextlib
import select
import socket
import socketserver
import threading
import time
from urllib.parse import urlsplit


class Tap(socketserver.ThreadingTCPServer):
    """A TCP relay before one engine. `asked` and `answered` are the times of the latest POST and of its reply."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = urlsplit(url).hostname, urlsplit(url).port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.asked = self.answered = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    """Copies one connection's bytes both ways, and notes when a POST and its reply begin."""

    def handle(self):
        tap, client, posted = self.server, self.request, False
        with contextlib.suppress(OSError), socket.create_connection(tap.target) as engine:
            for end in (client, engine):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([client, engine], [], [])[0][0]).recv(1 << 20):
                if source is client and data.startswith(b"POST "):
                    posted, tap.asked, tap.answered = True, time.perf_counter(), None
                elif source is engine and posted:
                    posted, tap.answered = False, time.perf_counter()
                (engine if source is client else client).sendall(data)
