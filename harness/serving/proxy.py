"""Runs `ascend-kv proxy` as a process."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def sum_of_samples(exposition, name, **labels):
    families = text_string_to_metric_families(exposition)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def metric_at(url, name, **labels):
    """The sum of the samples with this full name and these labels."""
    with urllib.request.urlopen(f"{url}/metrics", timeout=60) as response:
        return sum_of_samples(response.read().decode(), name, **labels)


class Proxy:
    """A running `ascend-kv proxy`.

    `with Proxy([p.url], [d.url]) as proxy:`. It is entered once it listens, whatever the engines' health.
    """

    def __init__(self, prefill_urls, decode_urls, env=None, args=()):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [sys.executable, "-m", "vllm_ascend_kv.cli", "proxy", f"--port={port}", *args]
        self._command += [f"--prefill={url}" for url in prefill_urls] + [f"--decode={url}" for url in decode_urls]
        self._env = {**os.environ, **(env or {})}

    def __enter__(self):
        self._log = tempfile.TemporaryFile()
        self.process = subprocess.Popen(self._command, env=self._env, stdout=self._log, stderr=self._log)
        deadline = time.monotonic() + 120
        while "Serving on" not in self.log():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError("The proxy did not start")
            time.sleep(0.05)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(*(line for line in self.log().splitlines() if '" 200 id=' not in line), sep="\n", file=sys.stderr)
        self._log.close()

    def log(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    @property
    def admin_url(self):
        """With `--admin-port=0` among the arguments."""
        return re.search(r"The admin port is at (\S+)", self.log())[1]

    def metric(self, name, **labels):
        return metric_at(self.url, name, **labels)
