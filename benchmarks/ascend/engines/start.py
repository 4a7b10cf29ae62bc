"""Prepares the process from which all engines are forked."""

import gc
import importlib
import logging
import os

from benchmarks.ascend.vendor import store, transfer_engine
from benchmarks.ascend.vendor.device import device
from harness import emulated_npu

RELEASE = "0.35"
_FIXED = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "VLLM_NO_USAGE_STATS": "1"}
_MODULES = (
    *("vllm.v1.engine.core", "vllm_ascend.ops", "vllm_ascend.worker.worker", "vllm_ascend.quantization"),
    *("vllm_ascend.attention.attention_v1", "vllm_ascend.attention.mla_v1", "vllm_ascend.worker.v2.model_runner"),
    *("vllm.model_executor.models.qwen3", "vllm.model_executor.models.deepseek_v2"),
    *("transformers.models.qwen2.modeling_qwen2", "transformers.generation.utils", "benchmarks.ascend.engines.engine"),
)


def prepare(board):
    """Imports take most of an engine's start, so they happen once, in the order that vllm-ascend's patches need."""
    if emulated_npu.RELEASE != RELEASE:
        raise SystemExit(f"This benchmark needs vLLM {RELEASE}, not {emulated_npu.RELEASE}.")
    os.environ.update(_FIXED)
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # It tidies up after the killed ranks.
    os.environ.pop("ASCEND_KV_TAKE_OVER", None)  # It would put our connectors in the peers' place.
    if "VLLM_LOGGING_LEVEL" not in os.environ:
        logging.Logger.isEnabledFor = lambda _, level: level >= logging.ERROR  # vllm-ascend resets any level.
    device()
    transfer_engine.install(board)
    store.install(board)
    gc.disable()
    importlib.import_module("torch").npu.get_device_name = lambda *_: board.link.chip
    importlib.import_module("benchmarks.ascend.vendor.streams").install()
    importlib.import_module("benchmarks.ascend.vendor.operators").install(board)
    importlib.import_module("vllm.plugins").load_general_plugins()
    for module in _MODULES:
        importlib.import_module(module)
    importlib.import_module("vllm_ascend_kv.cpu_platform").drop_accelerator_costs()
    gc.freeze()
    gc.enable()
