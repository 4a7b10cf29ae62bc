"""Imports vLLM once and forks a `vllm` command for each request, since importing is most of an engine's start-up.

Usage: python -m harness.serving.launcher cpu|ascend

Requests are JSON lines on stdin, each answered with a process id on stdout. When stdin closes, as it does however the
test process ends, every process group that was started is killed. Children are never reaped, so that their ids cannot
be reused and their exit status stays readable.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
from pathlib import Path

COMMANDS = (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
)


def preload(*modules):
    for module in modules:
        importlib.import_module(module)


def preload_cpu():
    preload("vllm.v1.engine.core", "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors")
    preload("vllm_ascend_kv.cpu_platform.worker")


def preload_ascend():
    """In the order of a real start, since vllm-ascend's patches depend on it."""
    importlib.import_module("vllm.plugins").load_general_plugins()
    preload("vllm.v1.engine.core", "vllm_ascend.ops", "vllm_ascend.worker.worker", "vllm_ascend.quantization")
    preload("vllm_ascend.attention.attention_v1")
    importlib.import_module("vllm_ascend_kv.cpu_platform").drop_accelerator_costs()
    folder = Path("build", "vllm-ascend")  # It writes into the current folder.
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


def fork_on_request(replies):
    """Returns only in a child, with that child's request."""
    groups = []
    try:
        for line in sys.stdin:
            if (pid := os.fork()) == 0:
                groups.clear()
                os.setpgid(0, 0)
                return json.loads(line)
            groups.append(pid)
            os.setpgid(pid, pid)  # On both sides, so that the group exists whichever runs first.
            print(pid, file=replies, flush=True)
        os._exit(kill(groups))
    except BrokenPipeError:
        os._exit(kill(groups))


def kill(groups):
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    return 0


def main(platform):
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        gc.disable()
        preload(*COMMANDS)
        {"cpu": preload_cpu, "ascend": preload_ascend}[platform]()
        preload("vllm.model_executor.models.qwen3")
        gc.freeze()
        gc.enable()
        sys.stdout.flush()
        request = fork_on_request(replies)

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["env"])
    importlib.import_module("vllm_ascend_kv").register()  # It reads the environment, and may have run before the fork.
    sys.argv = ["vllm", *request["arguments"]]
    importlib.import_module("vllm.entrypoints.cli.main").main()


if __name__ == "__main__":
    main(*sys.argv[1:])
