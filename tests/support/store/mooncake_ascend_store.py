"""A stand-in for `mooncake.store` of Mooncake's NPU build, with every client in this process.

It holds real bytes, and reads the variables as Mooncake and HIXL do, without the package's code for that.
"""

import json
import os
import socket
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support.transport import mooncake_ascend
from tests.support.transport.movers import device_for
from tests.support.transport.remote_memory import covers, in_thread, memory_at
from vllm_ascend_kv.memory.device import Npu
from vllm_ascend_kv.transport.hixl import Releases

NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9392", "A5": "Ascend950PR"}
CONTAINER = Releases(cann=(9, 1, 0), driver=(25, 5, 0), mooncake=(0, 3, 11))
FULL, INVALID, MISSING, TRANSFER_FAILED = -200, -600, -704, -800
_VARIABLES = (
    *("ASCEND_ENABLE_USE_FABRIC_MEM", "HCCL_INTRA_ROCE_ENABLE", "ASCEND_BUFFER_POOL"),
    *("ASCEND_GLOBAL_RESOURCE_CONFIG", "ASCEND_LOCAL_COMM_RES"),
)


class AscendHost:
    """One host's NPUs, and a pool on it: a master at `master`, the `objects`, and the `clients` that were set up."""

    def __init__(self, chip, releases, master):
        self.chip, self.releases, self.master = chip, releases, master
        self.objects, self.clients, self.pinned = {}, [], {}
        self.taken_ports = set()  # Pairs of an NPU and a port of its network card, which other processes have.
        self.has_fabric = False

    def start_link(self, of_store):
        """What a transfer engine that starts now would connect with, or None if it would not start."""
        variables = os.environ
        resources = json.loads(variables.get("ASCEND_GLOBAL_RESOURCE_CONFIG") or "{}")
        knows_roles = self.releases.mooncake >= (0, 3, 12)
        if of_store and knows_roles:
            resources = resources.get("store", resources)
        nested = resources.get("comm_resource_config", {})
        protocols = str(resources.get("comm_resource_config.protocol_desc", nested.get("protocol_desc", "")))
        port = int(resources.get("comm_resource_config.listen_port", nested.get("listen_port", 16666)))
        is_new_mode = "1.3" in variables.get("ASCEND_LOCAL_COMM_RES", "") or protocols
        has_relay = variables.get("ASCEND_BUFFER_POOL", "0:0") != "0:0"
        # Only the store reads this, with any value. In 0.3.11 it then holds for every later engine of the process.
        self.has_fabric |= of_store and "ASCEND_ENABLE_USE_FABRIC_MEM" in variables
        if (torch.npu.current_device(), port) in self.taken_ports:
            return None
        if self.has_fabric and (of_store or not knows_roles):
            return "fabric" if self.chip == "A3" and not has_relay else None
        if has_relay:
            return None if is_new_mode else "relay"
        if self.chip == "A5":
            return "ub" if is_new_mode or self.releases.cann >= (9, 2) else None
        is_roce = variables.get("HCCL_INTRA_ROCE_ENABLE") == "1" or ("roce" in protocols and "hccs" not in protocols)
        return "roce" if is_roce else "hccs"


class _SharedEngine(mooncake_ascend.TransferEngine):
    """The engine's stand-in, which a store client can be given."""

    def __init__(self, ascend_host):
        super().__init__()
        self._ascend_host = ascend_host

    def initialize(self, *arguments):
        self.link = self._ascend_host.start_link(of_store=False)
        return super().initialize(*arguments) if self.link else -1

    def get_engine(self):
        return self


class _StoreClient:
    """`MooncakeDistributedStore`. Every segment counts as another process's."""

    def __init__(self, host):
        self._host, self._ranges, self.link, self.lent = host, {}, None, 0

    def setup(self, name, metadata, segment, local_buffer, protocol, devices, master, engine=None):
        if protocol == "rpc_only":
            return 0
        if protocol != "ascend":  # The NPU build installs no other transport.
            return INVALID
        torch.npu.require_device("setup")
        self.link = engine.link if engine else self._host.start_link(of_store=True)
        self.shares_engine = engine is not None
        if engine:
            self._ranges = engine.ranges
        if not self.link or (self.link == "fabric" and (segment % 2**30 or local_buffer % 2**30)):
            return INVALID
        self.lent, self.npu = segment, torch.npu.current_device()
        self._host.clients.append(self)
        return 0

    def register_buffer(self, address, size):
        if self.link == "fabric" and covers(self._host.pinned, address, size):
            return INVALID
        self._ranges[address] = size
        return 0

    def _reaches(self, address, size):
        """Whether bytes can move between this buffer and a segment, which is host memory."""
        torch.npu.require_device("a transfer of the store")
        if self.link == "fabric":
            return not covers(self._host.pinned, address, size)
        return self.link != "hccs" and covers(self._ranges, address, size)

    def batch_is_exist(self, names):
        return [int(name in self._host.objects) for name in names]

    def batch_put_from_multi_buffers(self, names, addresses, sizes, placement):
        return [self._put(name, *at, *size) for name, at, size in zip(names, addresses, sizes, strict=True)]

    def _put(self, name, address, size):
        if not any(client.lent for client in self._host.clients):
            return FULL
        if not self._reaches(address, size):
            return TRANSFER_FAILED
        self._host.objects.setdefault(name, bytes(memory_at(address, size)))
        return 0

    def batch_get_into_multi_buffers(self, names, addresses, sizes):
        return [self._get(name, *at, *size) for name, at, size in zip(names, addresses, sizes, strict=True)]

    def _get(self, name, address, size):
        if (value := self._host.objects.get(name)) is None:
            return MISSING
        if len(value) != size or not self._reaches(address, size):
            return TRANSFER_FAILED
        memory_at(address, size)[:] = value
        return size

    def get_size(self, name):
        return len(self._host.objects[name]) if name in self._host.objects else MISSING

    def remove(self, name, force):
        return 0 if self._host.objects.pop(name, None) else MISSING


def _hang_up_on_everyone(listener):
    while True:
        listener.accept()[0].close()


@contextmanager
def ascend_host(chip, variables, releases=CONTAINER):
    """Make the emulated NPU a `chip`, with only these of HIXL's variables. Yields an `AscendHost` and NPU 0."""
    import mooncake

    with ExitStack() as stack:
        device = stack.enter_context(device_for("mooncake/stand-in"))
        stack.enter_context(patch.dict(os.environ))
        for name in _VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(variables)

        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        in_thread(partial(_hang_up_on_everyone, listener))
        host = AscendHost(chip, releases, f"127.0.0.1:{listener.getsockname()[1]}")

        def allocate_host(npu, nbytes, allocate=Npu.allocate_host):
            buffer = allocate(npu, nbytes)
            host.pinned[buffer.region.start] = nbytes
            kept.append(buffer)  # Or its addresses could come back as the NPU's.
            return buffer

        kept = []
        stack.callback(kept.clear)
        client_class = type("Store", (_StoreClient,), {"__init__": lambda self: _StoreClient.__init__(self, host)})
        store = SimpleNamespace(MooncakeDistributedStore=client_class, ReplicateConfig=SimpleNamespace)
        patcher = stack.enter_context(pytest.MonkeyPatch.context())
        patcher.setattr(mooncake, "store", store, raising=False)
        patcher.setitem(sys.modules, "mooncake.engine", SimpleNamespace(TransferEngine=partial(_SharedEngine, host)))
        patcher.setattr(Npu, "allocate_host", allocate_host)
        patcher.setattr(torch.npu, "get_device_name", lambda index=None: f"{NAMES[chip]} (emulated)")
        patcher.setattr(Releases, "installed", lambda *_: releases)
        yield host, device
