"""Whatever listens at etcd's address, looking for the leader ends in an address or an OSError."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from vllm_ascend_kv.store.pool.master import live_master


def value(text):
    return json.dumps({"kvs": [{"value": base64.b64encode(text).decode()}]}).encode()


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (404, b"", "its JSON gateway gave status 404"),
        (200, b"{}", "knows no leader of the cluster 'mooncake_cluster'"),
        (200, value(b"nowhere"), "HOST:PORT, not 'nowhere'"),
        *((200, body, "cannot be read") for body in (b"<html>", b"7", b'{"kvs": []}', value(b"\xff"), b"[" * 9999)),
    ],
    ids=range(8),
)
def test_a_bad_answer_is_an_unreachable_pool(status, body, reason, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.delenv("MC_STORE_CLUSTER_ID", raising=False)
    monkeypatch.setattr("vllm_ascend_kv.store.pool.master.PROBE_SECONDS", 60)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(OSError, match=reason):
            live_master(f"etcd://127.0.0.1:{server.server_port}")
