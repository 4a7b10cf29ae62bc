"""`ascend-kv status`, against the real proxy and servers that have only an engine's /health and /metrics."""

import contextlib
import json
import os
import re
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from harness.serving.evidence import eventually
from harness.serving.proxy import Proxy
from harness.serving.stub_engine import metrics_of
from vllm_ascend_kv.cli import app
from vllm_ascend_kv.control.directory import LocalDeployment, listed_deployment, local_deployments
from vllm_ascend_kv.engine_info import EngineInfo
from vllm_ascend_kv.status import fleet

FINGERPRINT = '{"weights": "0123456789abcdef0123456789abcdef"}'
PREFILL = metrics_of(EngineInfo("handoff", "kv_producer", FINGERPRINT), EngineInfo("store", "kv_both", FINGERPRINT))
PREFILL += """\
ascend_kv_tokens_total{path="host"} 16
ascend_kv_tokens_total{path="pool"} 32
ascend_kv_saved_tokens_total{path="host"} 160
ascend_kv_saved_tokens_total{path="pool"} 96
ascend_kv_dropped_tokens_total{path="pool"} 64
ascend_kv_host_blocks 10
ascend_kv_held_blocks 4
ascend_kv_pool_up{engine="0"} 1
ascend_kv_pool_up{engine="1"} 0
"""
DECODE = metrics_of(EngineInfo("handoff", "kv_consumer", FINGERPRINT))
DECODE += """\
ascend_kv_tokens_total{engine="0",path="handoff"} 99
ascend_kv_tokens_total{engine="1",path="handoff"} 1
ascend_kv_failures_total{cause="peer_silent"} 0
ascend_kv_failures_total{cause="checksum"} 2
vllm:num_requests_waiting 3
"""
# A process that is listed and answers as an engine's scheduler does.
SCHEDULER = """
import sys
from vllm_ascend_kv.control.channel import Channel
from vllm_ascend_kv.control.directory import listed
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.handoff.messages import HandoffMessage, Status

channel = Channel(HandoffMessage, "127.0.0.1", None, Trust.from_environment())
channel.start(lambda peer, _: channel.send(peer, Status("the engine", [], [])))
with listed(channel.me.address):
    print(channel.me.address, flush=True)
    sys.stdin.read()
channel.close()
"""


@contextlib.contextmanager
def serving(text, status=200):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def dead():
    """The URL of a port that refuses connections, and that nobody else can take."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def status(*arguments):
    return CliRunner().invoke(app, ["status", *arguments])


def rows(output, url):
    """The cells of the table rows of this engine."""
    lines = [[cell.strip() for cell in re.split("[│|]", line)[1:-1]] for line in output.splitlines()]
    return [cells[1:] for cells in lines if cells[:1] == [url.removeprefix("http://")]]


def test_a_proxys_url_shows_its_engines_and_their_stores(dead):
    with serving(PREFILL) as p, serving(DECODE) as d, Proxy([p], [d, dead], env={"ASCEND_KV_SECRET": "s"}) as proxy:
        eventually(lambda: proxy.metric("ascend_kv_proxy_engine_up") == 2)
        result = status(f"{proxy.url}/v1")
        instances = json.loads(status(proxy.url, "--json").stdout)[proxy.url]["instances"]
    assert result.exit_code == 0
    assert rows(result.output, p) == [
        ["prefill", "up", "0", "01234567", "0", "4"],
        ["host", "10 blocks", "16", "160", "0"],
        ["pool", "down", "32", "96", "64"],
    ]
    assert rows(result.output, d) == [["decode", "up", "0", "01234567", "100", "0"]]
    assert rows(result.output, dead) == [["decode", "down", "0", "-", "-", "-"]]
    assert "failures: 2 checksum\n" in result.output and "refuses connections" in result.output
    assert {each["url"]: each["counters"] and each["counters"]["held_blocks"] for each in instances} == {
        p: 4,
        d: 0,
        dead: None,
    }


def test_an_engines_url_shows_it_alone_even_if_another_address_fails(dead):
    with serving(DECODE.replace("checksum", "[red]\x1b[2J")) as d:
        result = status(dead, d)
    assert result.exit_code == 1 and "cannot be read" in result.stderr
    assert rows(result.output, d) == [["decode", "up", "3", "01234567", "100", "0"]]
    assert r"2 [red]\x1b[2J" in result.output


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("", 401, "answered HTTP 401"),
        ("<html>", 200, "is no ascend-kv proxy"),
        (metrics_of(), 200, "no engine that exports"),
        ("ascend_kv_tokens_total{", 200, "cannot be read"),
        ('ascend_kv_tokens_total{path="handoff"} +Inf', 200, "cannot be read"),
        ("ascend_kv_proxy_open_transfers 0", 200, "cannot be read"),
    ],
)
def test_another_server_gets_a_clear_error(text, code, message):
    with serving(text, code) as url:
        result = status(url)
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.parametrize(
    "address", ["ftp://127.0.0.1:1", "http://", "http://127.0.0.1:x", "http://[::1", "localhost:1"]
)
def test_so_does_a_bad_address(address):
    result = status(address)
    assert result.exit_code == 1 and result.stderr.startswith("Error:")


def test_a_frozen_server_is_given_up_on(monkeypatch):
    monkeypatch.setattr(fleet, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "did not answer within" in status(f"http://127.0.0.1:{silent.getsockname()[1]}").stderr


def test_without_arguments_it_finds_up_and_the_secret_that_up_made(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("ASCEND_KV_SECRET", "of another deployment")
    env = os.environ | {"TMPDIR": str(tmp_path), "ASCEND_KV_SECRET": "hidden"}
    with (
        serving(DECODE) as url,
        listed_deployment(LocalDeployment(url, "hidden")),
        subprocess.Popen([sys.executable, "-c", SCHEDULER], env=env, stdin=-1, stdout=-1, text=True) as engine,
    ):
        address = engine.stdout.readline().strip()
        result = status()
        assert result.exit_code == 0 and rows(result.output, url) and f"{address}  the engine" in result.output
        assert json.loads(status("--json").stdout) == {address: {"name": "the engine", "peers": [], "transfers": []}}
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    assert not local_deployments() and "No engine" in status().output
