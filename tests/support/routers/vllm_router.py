"""Runs vllm-router, which calls P first, as a process."""

import contextlib
import subprocess
import urllib.request
from types import SimpleNamespace

from harness.serving.engines import ROOT, free_port
from harness.serving.evidence import eventually


@contextlib.contextmanager
def vllm_router(prefill_url, decode_url):
    port, url = free_port(), "http://127.0.0.1"
    command = [ROOT / ".venv/bin/vllm-router", "--vllm-pd-disaggregation"]
    command += ["--prefill", prefill_url, "--decode", decode_url, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]

    def serves():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}:{port}/health", timeout=5):
            return True

    with subprocess.Popen(command) as process:
        try:
            eventually(serves, 120)
            yield SimpleNamespace(url=f"{url}:{port}")
        finally:
            process.kill()
