"""Runs the stock vLLM wheel on a CPU with Ascend's KV layouts, in plain PyTorch. Off unless ASCEND_KV_CPU is set."""

import os

VARIABLE = "ASCEND_KV_CPU"
LAYOUTS = ("paged", "split", "fused")


def register() -> str | None:
    """vLLM's platform entry point. vLLM swallows errors raised here, so the platform checks the value later."""
    if not os.environ.get(VARIABLE):
        return None
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # Forking is safe without a device context, and spares each process a new import of vLLM.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    return f"{__name__}.platform.HostPlatform"


def chosen_layout() -> str:
    layout = os.environ.get(VARIABLE, "")
    if layout not in LAYOUTS:
        raise ValueError(f"{VARIABLE}={layout!r} is not a KV layout; use one of {', '.join(LAYOUTS)}, or unset it")
    return layout


def drop_accelerator_costs() -> None:
    """Switch off two habits of vLLM's that pay off only beside an accelerator."""
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
    from vllm.model_executor.models import registry

    # vLLM inspects a model in a fresh interpreter, so as not to initialise CUDA. Without CUDA that only costs time.
    registry._run_in_subprocess = lambda function: function()
    # Readers of vLLM's shared-memory queues spin for a second after each message, on cores that the model needs.
    SpinCondition.__init__.__defaults__ = (0.0,)
