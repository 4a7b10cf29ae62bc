import importlib.util
import logging
import os
import sys

import pytest

# vLLM picks its platform once, and any test module may be the first to import it.
if not importlib.util.find_spec("torch_npu"):
    os.environ.setdefault("ASCEND_KV_CPU", "paged")

# Two vLLM versions that share a cache evict each other's model descriptions, which take long to rebuild.
os.environ.setdefault("VLLM_CACHE_ROOT", os.path.join(sys.prefix, "vllm-cache"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Show the end of each running engine's log beside a failure."""
    report = yield
    if report.failed and (engines := sys.modules.get("tests.support.engines")):
        report.sections += [(f"log of {engine.url}", engine.log()[-3000:]) for engine in engines.running]
    return report


@pytest.fixture
def log(caplog):
    """`caplog` for the engine's logger, which vLLM keeps from propagating."""
    logger = logging.getLogger("vllm.ascend_kv")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
