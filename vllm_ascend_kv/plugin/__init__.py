"""What happens as vLLM loads its plugins, in each of its processes. No connector is imported."""

import contextlib
import importlib.util

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_ascend_kv.options import names
from vllm_ascend_kv.options.connectors import takes_over
from vllm_ascend_kv.plugin import announcement, take_over


def install() -> None:
    """May run several times in one process, and before or after vllm-ascend's plugin."""
    for name in names.registered(has_vllm_ascend=bool(importlib.util.find_spec("vllm_ascend"))):
        with contextlib.suppress(ValueError):  # It is registered already.
            KVConnectorFactory.register_connector(name, names.PACKAGE, name)
    announcement.install()
    if takes_over():
        take_over.install()
