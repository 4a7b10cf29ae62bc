"""Starts each contender's engines and router, or puts a router before engines that already run."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from benchmarks.compare.contenders import CONTENDERS, SINGLE, Contender
from benchmarks.compare.processes import demote_spinning_threads
from benchmarks.compare.tap import Tap
from benchmarks.compare.wheels import NIXL
from harness.serving.engines import STEADY_MALLOC, Engine, free_port, start_all
from harness.serving.evidence import eventually
from harness.serving.proxy import Proxy, metric_at

# One launcher serves all engines only if they agree on PYTHONPATH.
ENGINE_ENV = {"PYTHONPATH": str(NIXL.folder), "VLLM_SERVER_DEV_MODE": "1", **STEADY_MALLOC}
SETTLE_SECONDS = 0.1  # For timers that came due in a pause.
PEER_PORT = 8998  # Mooncake's default bootstrap port, for engines that already run.


@dataclass
class Deployment:
    """One contender's running engines, and the URL that clients use. A single engine is its own P and D."""

    name: str
    contender: Contender
    prefill_url: str
    decode_url: str
    peer_port: int = PEER_PORT
    engines: list[Engine] = field(default_factory=list)
    url: str = ""
    tap: Tap | None = None
    proxy: Proxy | None = None

    @property
    def urls(self):
        return {self.prefill_url, self.decode_url}

    def loaded_tokens(self):
        return metric_at(self.decode_url, "vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    @contextlib.contextmanager
    def turn(self):
        """Even idle engines take CPU, so they run only in their turn. It ends once no lease is open."""
        self._signal(signal.SIGCONT)
        time.sleep(SETTLE_SECONDS)
        if self.proxy:  # A probe that the pause interrupted counts as failed.
            eventually(lambda: self.proxy.metric("ascend_kv_proxy_engine_up") == 2)
        yield self
        eventually(lambda: not any(metric_at(url, "vllm:kv_cache_usage_perc") for url in self.urls))
        self._signal(signal.SIGSTOP)

    def _signal(self, sig):
        for engine in self.engines:
            engine.signal(sig)
        if self.proxy and self.engines:
            self.proxy.process.send_signal(sig)


@contextlib.contextmanager
def deploy(options, block_size, cache_tokens):
    """Yields a deployment for each contender, the single engine first."""
    with contextlib.ExitStack() as stack:
        if options.running:
            fleet = [Deployment(name, CONTENDERS[name], urls[0], urls[-1]) for name, urls in options.running.items()]
        else:
            flags = _flags(options, block_size, cache_tokens)
            # Those that spin come last, or they would slow the others' start.
            fleet = []
            for spinning in (False, True):
                names = [name for name in options.contenders if CONTENDERS[name].spins == spinning]
                fleet += (started := [_launch(name, options.model, flags, stack) for name in names])
                start_all(*(engine for deployment in started for engine in deployment.engines))
        for deployment in reversed(fleet):
            with deployment.turn():
                if deployment.contender.spins:
                    demote_spinning_threads(deployment.engines)
                _start_router(deployment, options.host, stack)
        yield sorted(fleet, key=lambda deployment: deployment.name != SINGLE)


def _flags(options, block_size, cache_tokens):
    return [
        *("--dtype=bfloat16", f"--block-size={block_size}", "--max-num-batched-tokens=2048"),
        f"--kv-cache-memory-bytes={cache_tokens * options.token_bytes}",
        f"--max-model-len={cache_tokens - 2 * block_size}",
        "--scheduler-cls=benchmarks.compare.fragmenting.FragmentingScheduler",
    ]


def _launch(name, model, flags, stack):
    contender, engines, ports = CONTENDERS[name], [], [free_port(), free_port()]
    roles = {"prefill": "kv_producer", "decode": "kv_consumer"} if contender.engine else {SINGLE: None}
    for (engine_id, role), port in zip(roles.items(), ports, strict=False):
        config, env = contender.engine(port) if role else (None, {})
        config = config and {**config, "kv_role": role, "engine_id": engine_id, "kv_load_failure_policy": "fail"}
        engines.append(Engine(model, config, *flags, layout=contender.layout, env=ENGINE_ENV | env))
        stack.push(engines[-1])
    return Deployment(name, contender, engines[0].url, engines[-1].url, ports[0], engines)


def _start_router(deployment, host, stack):
    contender, deployment.url = deployment.contender, deployment.decode_url
    if contender.engine is None:
        return
    tap = deployment.tap = stack.enter_context(Tap(deployment.prefill_url))
    if not contender.is_peer:
        proxy = Proxy([tap.url], [deployment.decode_url], args=[f"--callback-host={host}"])
        deployment.proxy, deployment.url = stack.enter_context(proxy), proxy.url
        return
    address = f"{host}:{free_port()}"
    params = contender.params(urlsplit(deployment.prefill_url).hostname, deployment.peer_port)
    command = [sys.executable, "-m", "benchmarks.compare.routers", contender.router, address]
    command += [tap.url, deployment.decode_url, json.dumps(params)]
    router = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    stack.callback(router.kill)
    if not router.stdout.readline():
        raise RuntimeError(f"the router of {deployment.name} did not start")
    deployment.url = f"http://{address}"


def in_turn(fleet, repeat):
    """Each deployment in its turn. Every repeat begins with another one."""
    first = repeat % len(fleet)
    for deployment in fleet[first:] + fleet[:first]:
        with deployment.turn():
            yield deployment
