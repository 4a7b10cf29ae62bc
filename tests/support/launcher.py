"""Imports vLLM once and forks a `vllm` command for each request, since importing is most of an engine's start-up.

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

PRELOADED = (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.engine.core",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm_ascend_kv.cpu_platform.worker",
    "vllm.model_executor.models.qwen3",
)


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


def main():
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        gc.disable()
        for module in PRELOADED:
            importlib.import_module(module)
        gc.freeze()
        gc.enable()
        sys.stdout.flush()
        request = fork_on_request(replies)

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["env"])
    sys.argv = ["vllm", *request["arguments"]]
    importlib.import_module("vllm.entrypoints.cli.main").main()


if __name__ == "__main__":
    main()
