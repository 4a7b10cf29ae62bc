import os
import subprocess
import sys

import pytest

# As vLLM does, this imports prometheus_client, may then set its variable, and forks engines.
SERVER = """
import os, sys
import prometheus_client
from prometheus_client.multiprocess import MultiProcessCollector
from vllm_ascend_kv.scheduling import metrics

metrics.export()
registry = prometheus_client.REGISTRY
if sys.argv[1]:
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = sys.argv[1]
    MultiProcessCollector(registry := prometheus_client.CollectorRegistry())
for engine in (0, 1, 1, 2):
    if not os.fork():
        counters = metrics.PauseCounters("m", engine)
        for _ in range(2 * (engine < 2)):
            counters.add(3, 0.25)
        os._exit(sys.modules["prometheus_client"] is not prometheus_client)
    assert os.wait()[1] == 0
print(prometheus_client.generate_latest(registry).decode())
"""


@pytest.mark.parametrize("mode", ["one server", "vLLM sets the folder", "the operator sets the folder"])
def test_the_server_exports_what_its_engines_count(mode, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("_ASCEND_KV", "PROMETHEUS"))}
    if mode == "the operator sets the folder":
        env["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path)
    command = [sys.executable, "-c", SERVER, "" if mode == "one server" else str(tmp_path)]
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    assert sorted(line for line in lines if line.startswith("ascend_kv")) == sorted(
        f'ascend_kv_{name}_total{{engine="{engine}",model_name="m"}} {value}'
        for name, values in {"pauses": (6.0, 12.0, 0.0), "paused_seconds": (0.5, 1.0, 0.0)}.items()
        for engine, value in enumerate(values)
    )
