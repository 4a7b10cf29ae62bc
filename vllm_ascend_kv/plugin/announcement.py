"""Logs, once for each engine, whose connectors it runs.

The plugin does this and not our connectors, because the line matters most when another package's connector was chosen.
"""

import logging
from collections.abc import Iterator

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from vllm_ascend_kv.options import names
from vllm_ascend_kv.options.parsing import logger
from vllm_ascend_kv.plugin.calls import arguments_of

_OWNERS = {names.PACKAGE: "vllm-ascend-kv", "vllm_ascend": "vllm-ascend", "vllm": "vLLM"}


def install() -> None:
    """vLLM has no hook for a connector's creation. Its factory logs a line then, so a log filter serves as one."""
    logging.getLogger(factory.__name__).addFilter(_announce)


def _announce(record: logging.LogRecord) -> bool:
    call = arguments_of(factory.KVConnectorFactory.create_connector)
    if record.levelno == logging.INFO and call.get("role") == KVConnectorRole.SCHEDULER:
        logger.info("KV connector: %s", " ".join(_describe(call["config"].kv_transfer_config)))
    return True


def _describe(config: KVTransferConfig) -> Iterator[str]:
    name, options = config.kv_connector, config.kv_connector_extra_config
    if name == "MultiConnector":
        for child in options.get("connectors") or ():
            yield from _describe(KVTransferConfig(**child))
        return
    selected = factory.KVConnectorFactory.get_connector_class(config)
    package = selected.__module__.partition(".")[0]
    is_ours = package == names.PACKAGE
    shown = names.counterpart(name, options) if is_ours and name in names.NAMES else selected.__name__
    yield f"{name} is {_OWNERS.get(package, package)}'s {shown}."
    if not is_ours:
        yield names.advice(name, config.kv_connector_module_path, options)
