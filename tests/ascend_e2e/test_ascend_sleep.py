"""Engines that sleep between hand-offs. The emulated NPU unmaps a sleeping cache, and wakes it up full of NaNs."""

import os
import signal
import subprocess
import sys

import pytest

from harness.serving.engines import post
from harness.serving.evidence import assert_drained
from harness.serving.pool import PoolServers
from tests.emulator import environment as emulator
from tests.support.ascend.engines import (
    assert_loaded_and_right,
    assert_reuses,
    decoder,
    deployment,
    engine,
    fresh,
    not_on_old,
    prefiller,
    serving,
)

pytestmark = [pytest.mark.full, not_on_old("it does not tell a connector of sleep")]

TOUCH_SLEEPING_MEMORY = """
import resource, torch
from torch_npu import pools

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
handles = []
pools.init_module(handles.append, None)
with pools.use_mem_pool(pools.MemPool(None)):
    cache = torch.zeros(8, device="npu")
pools.python_unmap_and_release(*handles[0])
pools.python_create_and_map(*handles[0])
print(cache.isnan().all().item(), flush=True)
pools.python_unmap_and_release(*handles[0])
cache.cpu()
"""


def sleeper(side, *arguments):
    return side(
        "gqa", *arguments, "--enable-sleep-mode", additional={"weight_nz_mode": 0}, env={"VLLM_SERVER_DEV_MODE": 1}
    )


def sleep_and_wake(server, level):
    post(f"{server.url}/sleep?level={level}", {})
    assert server.metric("vllm:engine_sleep_state", sleep_state="awake") == 0
    if level == 1:
        post(f"{server.url}/wake_up", {})
    else:  # As a trainer does, since the weights are lost too.
        post(f"{server.url}/wake_up?tags=weights", {})
        post(f"{server.url}/collective_rpc", {"method": "reload_weights"})
        post(f"{server.url}/wake_up?tags=kv_cache", {})


def test_emulated_sleep_destroys_memory_and_forbids_touching_it():
    command = sys.executable, "-c", TOUCH_SLEEPING_MEMORY
    result = subprocess.run(command, env=os.environ | emulator.variables(), capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("True\n", -signal.SIGSEGV), result.stderr


def test_hand_offs_resume_after_either_engine_has_slept():
    """The prompt stays the same, so a block that either side remembered would be wrong or go uncounted."""
    with deployment(sleeper(prefiller), sleeper(decoder)) as (url, p, d):
        assert_loaded_and_right(url, d, prompt := fresh(300))
        for level in (1, 2):
            for sleepers in ([p], [d], [p, d]):
                for server in sleepers:
                    sleep_and_wake(server, level)
                assert_loaded_and_right(url, d, prompt if d in sleepers else fresh(300))
        assert_drained(p, d)


def test_the_pool_is_shared_after_sleep():
    with PoolServers() as pool, serving(*(sleeper(engine, pool.config()) for _ in range(2))) as engines:
        for server in engines:
            sleep_and_wake(server, level=1)
        assert_reuses(*engines, tier="pool")
