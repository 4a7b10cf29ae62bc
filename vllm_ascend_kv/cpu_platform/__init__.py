"""Runs the stock vLLM wheel on a CPU with Ascend's KV layouts, in plain PyTorch. Off unless ASCEND_KV_CPU is set."""

import os

VARIABLE = "ASCEND_KV_CPU"
LAYOUTS = ("paged", "split", "fused")


def register() -> str | None:
    """vLLM's platform entry point. vLLM swallows errors raised here, so the platform checks the value later."""
    if not os.environ.get(VARIABLE):
        return None
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # There is no device context to inherit, and a spawned process would import vLLM all over again.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    return f"{__name__}.platform.HostPlatform"


def chosen_layout() -> str:
    layout = os.environ.get(VARIABLE, "")
    if layout not in LAYOUTS:
        raise ValueError(f"{VARIABLE}={layout!r} is not a KV layout; use one of {', '.join(LAYOUTS)}, or unset it")
    return layout
