"""Real `vllm serve` engines on the CPU platform or inside vllm-ascend, and comparison of their answers."""

import contextlib
import functools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from harness.serving.models import MODELS, VOCAB_SIZE, model_path

# Float32 sums differ by about 1e-5 from one batch shape to another. One wrong block moves them by 1e-2 or more.
LOGPROB_TOLERANCE = 1e-3
START_TIMEOUT = 600
ROOT = Path(__file__).parents[2]

COMMON_FLAGS = (
    *("--dtype", "float32", "--kv-cache-memory-bytes", str(64 * 2**20), "--api-server-count", "1"),
    *("--enforce-eager", "--disable-uvicorn-access-log"),
)
DEFAULT_FLAGS = (*COMMON_FLAGS, "--block-size", "16", "--max-model-len", "2048", "--max-num-seqs", "32")
DEFAULT_ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONUNBUFFERED": "1",
}
# Or an engine's speed depends by 20% on whether glibc happens to give the model's temporaries back to the kernel.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 31)}
# Variables that are read before vLLM has been imported. Engines share a launcher only if they agree on these.
_READ_AT_IMPORT = ("PYTHON", "LD_", "OMP_", "MALLOC_", "HF_", "VLLM_LOGGING", "VLLM_PLUGINS")


@dataclass(frozen=True, eq=False)
class Platform:
    """What an engine runs on, and the defaults that go with it. `name` is the launcher's argument."""

    name: str
    variables: Callable[[], dict]
    flags: tuple
    additional_config: dict
    vocab_size: int


CPU = Platform("cpu", lambda: {"ASCEND_KV_CPU": "paged"}, DEFAULT_FLAGS, {}, VOCAB_SIZE)

running = set()  # conftest.py shows their logs when a test fails


class _Launcher:
    """A process that has imported vLLM once, and forks a `vllm` command for each request."""

    def __init__(self, platform, env):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "harness.serving.launcher", platform.name],
            cwd=ROOT,
            env=os.environ | DEFAULT_ENV | platform.variables() | dict(env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._thread = ThreadPoolExecutor(1)

    def launch(self, **request):
        """Returns the future process id."""
        return self._thread.submit(self._launch, request)

    def _launch(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, "the launcher could not import vLLM; see its error output"
        return int(reply)


_launcher = functools.cache(_Launcher)


def _launch(arguments, env, log, platform=CPU):
    early = frozenset(item for item in env.items() if item[0].startswith(_READ_AT_IMPORT))
    return _launcher(platform, early).launch(arguments=arguments, env=env, log=log.name)


def _returncode(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return os.waitstatus_to_exitcode(int(fields[-1])) if fields[0] == "Z" else None


def run_vllm(arguments, env):
    """Run a `vllm` command to its end. If it fails, raise RuntimeError with its output."""
    with tempfile.NamedTemporaryFile("r") as log:
        pid = _launch(arguments, env, log).result()
        while (returncode := _returncode(pid)) is None:
            time.sleep(0.05)
        if returncode:
            raise RuntimeError(f"vllm {' '.join(arguments)} failed:\n{log.read()[-20000:]}")


class Engine:
    """One `vllm serve` in a process group of its own. It starts at once; `start_all` or `with` waits until it serves.

    `model` is a path or a name in MODELS. `flags` override the platform's. `layout` is for the CPU platform.
    `additional` goes into --additional-config.
    """

    def __init__(self, model, kv_config=None, *flags, platform=CPU, layout=None, additional=None, env=None, port=None):
        self.platform, self.model_name = platform, model
        self.model = model_path(model, vocab_size=platform.vocab_size) if model in MODELS else str(model)
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._arguments = ["serve", self.model, "--host", "127.0.0.1", "--port", str(self.port), *platform.flags]
        if additional := platform.additional_config | (additional or {}):
            self._arguments += ["--additional-config", json.dumps(additional)]
        if kv_config:
            self._arguments += ["--kv-transfer-config", json.dumps(kv_config)]
        self._arguments += map(str, flags)
        self._env = {"ASCEND_KV_CPU": layout} if layout else {}
        self._env |= {name: str(value) for name, value in (env or {}).items()}
        self._log = tempfile.NamedTemporaryFile(prefix="engine-", suffix=".log")  # noqa: SIM115 (lives with the engine)
        self._start()

    def _start(self):
        self._pid = _launch(self._arguments, self._env, self._log, self.platform)
        running.add(self)

    @property
    def pid(self):
        """The API server's process id, which is also the group's."""
        return self._pid.result()

    @property
    def returncode(self):
        """None while the API server's process runs."""
        return _returncode(self.pid)

    def wait(self):
        """Wait until the engine serves. If it exits first, raise RuntimeError with its log."""
        deadline = time.monotonic() + START_TIMEOUT
        while self.returncode is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=2):
                return self
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"vllm {' '.join(self._arguments)} did not start:\n{self.log()[-20000:]}")

    def log(self):
        lines = Path(self._log.name).read_text(errors="replace").splitlines(keepends=True)
        return "".join(line for line in lines if "] Route: /" not in line)

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels; 0 if there are none."""
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=60) as response:
            lines = [line for line in response.read().decode().splitlines() if line.startswith(name)]
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == name and all(sample.labels.get(key) == str(value) for key, value in labels.items())
        )

    def signal(self, sig):
        """Signal every process of the engine."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, sig)

    def stop(self):
        """Kill the engine, and wait until its port is free."""
        self.signal(signal.SIGKILL)
        while self in running and (self.returncode is None or _listening(self.port)):
            time.sleep(0.02)
        running.discard(self)

    def restart(self):
        """Kill the engine, start it again on the same port, and wait until it serves."""
        self.stop()
        self._start()
        return self.wait()

    def __enter__(self):
        return self.wait()

    def __exit__(self, kind, error, traceback):
        if isinstance(error, Exception):
            error.add_note(f"--- log of {self.url} ---\n{self.log()[-40000:]}")
        self.stop()
        broken = [line for line in self.log().splitlines() if "A rule of the NPU was broken" in line]
        assert not broken, broken


def start_all(*engines):
    """Wait until all the engines serve, and return them. If one fails, stop them all."""
    try:
        return tuple(engine.wait() for engine in engines)
    except BaseException:
        for engine in engines:
            engine.stop()
        raise


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def random_prompt(length, seed=0, vocab_size=VOCAB_SIZE):
    """Token ids, none of them special. Prompts of different seeds share no prefix; a longer one extends a shorter."""
    return random.Random(seed).choices(range(100, vocab_size), k=length)


def post(url, body, headers=None, timeout=300):
    """POST JSON and return the JSON reply. An error status raises urllib's HTTPError, with the reply as `.reason`."""
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
    )
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return json.loads(response.read() or "null")
    except urllib.error.HTTPError as error:
        error.msg = error.read().decode(errors="replace")
        raise


def complete(url, prompt, *, headers=None, timeout=300, **fields):
    """The reply of /v1/completions: by default 8 greedy tokens, as ids, with their log-probabilities."""
    defaults = {
        "max_tokens": 8,
        "temperature": 0,
        "logprobs": 0,
        "ignore_eos": True,
        "return_tokens_as_token_ids": True,
    }
    return post(f"{url}/v1/completions", {"prompt": prompt, **defaults, **fields}, headers, timeout)


def token_ids(answer, choice=0):
    return [int(token.removeprefix("token_id:")) for token in answer["choices"][choice]["logprobs"]["tokens"]]


def assert_same_answer(got, expected, tolerance=LOGPROB_TOLERANCE):
    """Two replies of `complete` have the same tokens, with log-probabilities within `tolerance`, in every choice."""
    assert len(got["choices"]) == len(expected["choices"]), "the numbers of choices differ"
    for ours, theirs in zip(got["choices"], expected["choices"], strict=True):
        ours, theirs = ours["logprobs"], theirs["logprobs"]
        assert theirs["tokens"], "there are no tokens to compare"
        assert ours["tokens"] == theirs["tokens"], f"tokens differ: {ours['tokens']} != {theirs['tokens']}"
        errors = [abs(a - b) for a, b in zip(ours["token_logprobs"], theirs["token_logprobs"], strict=True)]
        assert all(error <= tolerance for error in errors), f"log-probabilities differ by {max(errors):.2g}"
