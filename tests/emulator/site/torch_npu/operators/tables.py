"""The operators of each library, by name, and the decorator that enters one."""

import functools

import torch
from torch.utils._pytree import tree_map_only

from torch_npu import graphs, held

TORCH_NPU = {}
EXTENSION = {}  # torch.ops._C_ascend
FLA = {}  # fla_npu.ops.ascendc
CANN = {}  # cann_ops_transformer
KERNELS = {}  # vllm-ascend's launchers of Triton kernels that the interpreter is too slow for, or cannot run.


def operator(*tables, on_cache=False):
    """The function sees CPU views of its tensors, and what it returns is on the NPU.

    With `on_cache` it reads and writes the KV cache through `held`, so the writes before it need not land first.
    """

    def as_host(tensor):
        if not on_cache and tensor.numel():
            held.catch_up(tensor.untyped_storage().data_ptr())
        return torch.ops.npu_emulator.as_host(tensor)

    def register(function):
        def run(*args, **kwargs):
            args, kwargs = tree_map_only(torch.Tensor, as_host, (args, kwargs))
            with torch._C.DisableTorchFunction():  # A caller may have made the NPU the default device.
                return tree_map_only(torch.Tensor, torch.ops.npu_emulator.as_npu, function(*args, **kwargs))

        def run_into(*args, out, workspace, **kwargs):
            out[0].copy_(run(*args, **kwargs)[0][: len(out[0])])

        @functools.wraps(function)
        def call(*args, **kwargs):
            if torch.compiler.is_compiling():  # Dynamo traces the plain PyTorch.
                return function(*args, **kwargs)
            return graphs.noted(run, *args, **kwargs)

        call.out = functools.partial(graphs.noted, run_into)
        for table in tables:
            table[function.__name__] = call
        return function

    return register
