"""A router that calls D first and P when D posts to its `metaserver`, as vllm-ascend's layerwise proxy does."""

import json
import threading
import urllib.error
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.serving.engines import post


class Metaserver:
    """A router that sends each request to D first, and to P when D calls back with its ticket."""

    def __init__(self, prefill_url, decode_url):
        self._prefill_url, self.decode_url = prefill_url, decode_url
        self._requests, self._lock = {}, threading.Lock()
        router = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                try:
                    is_callback = self.path == "/v1/metaserver"
                    status, reply = router._prefill(body) if is_callback else router._decode(body, self.headers)
                except urllib.error.HTTPError as error:
                    status, reply = (502 if is_callback else error.code), {"error": error.reason}
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def _decode(self, body, headers):
        request_id, prompt = headers.get("X-Request-Id") or str(uuid.uuid4()), body["prompt"]
        children = len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1
        entry = {"id": request_id, "body": body, "children": children, "posted": {}, "prefilled": threading.Event()}
        self._requests.update({f"cmpl-{request_id}-{index}": entry for index in range(children)})
        params = {"do_remote_prefill": True, "do_remote_decode": False, "metaserver": f"{self.url}/v1/metaserver"}
        upstream_body = {**body, "kv_transfer_params": params}
        return 200, post(f"{self.decode_url}/v1/completions", upstream_body, {"X-Request-Id": request_id})

    def _prefill(self, params):
        if (entry := self._requests.get(params["request_id"])) is None:
            return 404, {"error": "unknown request"}
        with self._lock:
            entry["posted"][params["request_id"]] = params
            is_last = len(entry["posted"]) == entry["children"]
        if not is_last:
            entry["prefilled"].wait(120)
            return 200, None
        if entry["children"] > 1:
            params = {**params, "batch_kv_transfer_params": dict(entry["posted"])}
        upstream_body = {
            **entry["body"],
            "max_tokens": 1,
            "min_tokens": 1,
            "stream": False,
            "kv_transfer_params": params,
        }
        try:
            post(f"{self._prefill_url}/v1/completions", upstream_body, {"X-Request-Id": entry["id"]})
        finally:
            entry["prefilled"].set()
        return 200, None

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
