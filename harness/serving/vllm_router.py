"""Runs vllm-router, which calls P first, as a process."""

import contextlib
import subprocess
import urllib.request
from types import SimpleNamespace

from harness.serving.engines import ROOT, free_port
from harness.serving.evidence import eventually


@contextlib.contextmanager
def running_vllm_router(prefill_urls, decode_urls, args=()):
    port, url = free_port(), "http://127.0.0.1"
    command = [ROOT / ".venv/bin/vllm-router", "--vllm-pd-disaggregation", "--host", "127.0.0.1", "--port", str(port)]
    command += [word for each in prefill_urls for word in ("--prefill", each)]
    command += [word for each in decode_urls for word in ("--decode", each)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), *args]

    def serves():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}:{port}/health", timeout=5):
            return True

    with subprocess.Popen(command) as process:
        try:
            eventually(serves, 120)
            yield SimpleNamespace(url=f"{url}:{port}")
        finally:
            process.kill()
