import importlib.util
import logging
import os
import sys

import pytest

from tests.emulator import environment


def pytest_addoption(parser):
    parser.addoption(
        "--emulated",
        action="store_true",
        help="put this process on the emulated NPU, with vllm-ascend, and run the tests marked `emulated`",
    )


def pytest_configure(config):
    # Two vLLM versions that share a cache evict each other's model descriptions, which take long to rebuild.
    os.environ.setdefault("VLLM_CACHE_ROOT", os.path.join(sys.prefix, "vllm-cache"))
    # PyTorch and vLLM pick their device once, and any test module may be the first to import them.
    if config.getoption("--emulated"):
        environment.activate()
    elif not importlib.util.find_spec("torch_npu"):
        os.environ.setdefault("ASCEND_KV_CPU", "paged")


def pytest_collection_modifyitems(config, items):
    """A process has the emulated NPU or has not, so each run takes the tests of its own kind."""
    kinds = {True: [], False: []}
    for item in items:
        kinds[bool(item.get_closest_marker("emulated"))].append(item)
    items[:] = kinds.pop(config.getoption("--emulated"))
    config.hook.pytest_deselected(items=kinds.popitem()[1])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Show the end of each running engine's log beside a failure."""
    report = yield
    if report.failed and (engines := sys.modules.get("harness.serving.engines")):
        report.sections += [(f"log of {engine.url}", engine.log()[-3000:]) for engine in engines.running]
    return report


@pytest.fixture
def log(caplog):
    """`caplog` for the engine's logger, which vLLM keeps from propagating."""
    logger = logging.getLogger("vllm.ascend_kv")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
