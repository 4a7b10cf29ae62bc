"""Loads vllm-ascend's own layerwise connector on a CPU, from its unpacked wheel.

Its logic runs unchanged. Events and streams do nothing, its configuration says that P and D have equal TP, and its
Mooncake engine speaks TCP. The wheel stays off the path, or its platform plugin would take over.
"""

import ast
import importlib
import sys
import types

import torch
import vllm.config  # These three must load before torch_npu is faked.
import vllm.distributed.kv_transfer.kv_connector.v1.base
import vllm.v1.worker.utils  # noqa: F401
from mooncake.engine import TransferEngine

from benchmarks.compare.wheels import VLLM_ASCEND

SOURCE = VLLM_ASCEND.folder / "vllm_ascend"
KV = "vllm_ascend.distributed.kv_transfer"


def fake(name, **attributes):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(attributes)
    return module


class Idle:
    """An event or stream with nothing to wait for."""

    record = synchronize = wait = lambda self, *args: None


class TorchOnCpu:
    """The `torch` module, except that every `torch.device(...)` is the CPU."""

    def __getattr__(self, name):
        return (lambda _: torch.device("cpu")) if name == "device" else getattr(torch, name)


def one_utility(name):
    """Defines a single function of vllm_ascend.utils, which cannot be imported whole without CANN."""
    for node in ast.parse((SOURCE / "utils.py").read_text()).body:
        if getattr(node, "name", None) == name:
            exec("from __future__ import annotations\nimport torch\n" + ast.unparse(node), vars(utils))
            return vars(utils)[name]
    raise AttributeError(name)


def tcp_engine(*_, **__):
    if engines.transfer_engine is None:
        engines.transfer_engine = TransferEngine()
        if status := engines.transfer_engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError(f"Mooncake did not start (status {status})")
    return engines.transfer_engine


torch.npu = types.SimpleNamespace(
    Event=Idle, Stream=Idle, current_stream=Idle, set_device=lambda _: None, current_device=lambda: 0
)
fake("torch_npu")
for package in ("vllm_ascend", "vllm_ascend.core", "vllm_ascend.distributed", KV, f"{KV}.kv_p2p", f"{KV}.utils"):
    fake(package, __path__=[str(SOURCE.joinpath(*package.split(".")[1:]))])
settings = types.SimpleNamespace(pd_head_ratio=1, pd_tp_ratio=1, num_head_replica=1, enable_kv_nz=False)
fake("vllm_ascend.ascend_config", get_ascend_config=lambda: settings)
fake("vllm_ascend.distributed.parallel_state", get_p_tp_group=None)
fake(f"{KV}.kv_p2p.mooncake_connector", GET_META_MSG=b"get_meta_msg")
utils = fake("vllm_ascend.utils", __getattr__=one_utility)

peer = importlib.import_module(f"{KV}.kv_p2p.mooncake_layerwise_connector")
engines = importlib.import_module(f"{KV}.utils.mooncake_transfer_engine").global_te
del sys.modules["torch_npu"]
peer.torch = TorchOnCpu()
engines.get_transfer_engine = tcp_engine
PeerConnector = peer.MooncakeLayerwiseConnector
