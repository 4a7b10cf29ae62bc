"""Puts every `RigEngine` on an NPU: the hardware, or the emulator with the fake model's work queued on a stream."""

import copy
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_map_only

from harness.rig import engine as rig
from harness.rig.fake_model import WrongKV

LAYER_SECONDS = 0.002  # Lets a thread that waits for no event read a layer before it is written.


def _moved(caches, device, origins):
    """The same tensors in aligned allocations of the device, as vllm-ascend makes them."""
    homes = {}

    def move(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in homes:
            home = homes[storage.data_ptr()] = device.allocate(storage.nbytes()).tensor
            origins.append((torch.empty(0, dtype=torch.uint8).set_(storage), home))
            home.copy_(origins[-1][0])
        home = homes[storage.data_ptr()].view(tensor.dtype)
        return home.as_strided(tensor.shape, tensor.stride(), home.storage_offset() + tensor.storage_offset())

    return tree_map_only(torch.Tensor, move, caches)


@contextmanager
def rig_on(device):
    """Yields a function that copies the caches back to the tensors that `allocate` returned."""
    start, origins = rig.RigEngine._start, []

    def copy_back():
        for origin, home in origins:
            origin.copy_(home)

    def start_on_device(engine, partition, num_blocks, allocate):
        start(engine, partition, num_blocks, lambda *arguments: _moved(allocate(*arguments), device, origins))

    with ExitStack() as stack:
        stack.enter_context(patch.object(rig.RigEngine, "_start", start_on_device))
        if "emulated" in device.name:
            stack.enter_context(_queued_model())
        yield copy_back


@contextmanager
def _queued_model():
    """A layer runs when an event after it is synchronised, or else at the end of the step, as sampling would force."""
    from torch_npu import streams

    run_layer, execute, errors = rig.run_layer, rig.RigEngine._execute, []

    def launch_layer(layer, views, *arguments):
        arguments = copy.deepcopy(arguments)

        def work():
            try:
                run_layer(layer, views, *arguments)
            except WrongKV as error:
                errors.append(error)  # This may be a connector's thread.

        time.sleep(LAYER_SECONDS)
        streams.default.launch(work)

    def execute_on_a_stream(engine, output):
        with patch.object(streams, "default", streams.Stream()) as stream:  # Each engine has a device to itself.
            result = execute(engine, output)
        if output.total_num_scheduled_tokens:
            time.sleep(LAYER_SECONDS)
        stream.synchronize()
        if errors:
            error, errors[:] = errors[0], []
            raise error
        return result

    with patch.object(rig, "run_layer", launch_layer), patch.object(rig.RigEngine, "_execute", execute_on_a_stream):
        yield
