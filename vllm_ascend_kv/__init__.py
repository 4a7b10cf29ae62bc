"""KV-cache connectors for vLLM on Ascend NPUs. Importing this module imports neither vLLM nor PyTorch."""

import importlib
from typing import Any

from vllm_ascend_kv.options import names

_MODULES = {
    names.LAYERWISE: "connectors.handoff",
    names.PULL: "connectors.handoff",
    names.STORE: "connectors.store",
    "PausingScheduler": "scheduling.scheduler",
}


def register() -> None:
    """vLLM's plugin entry point: make the connector names known without importing the connectors."""
    importlib.import_module(f"{__name__}.plugin").install()
    importlib.import_module(f"{__name__}.scheduling").prepare()


def __getattr__(name: str) -> Any:
    """Import a connector or the scheduler on first use.

    An old connector name is an alias and not a subclass, because `MultiConnector` looks statistics up by class name.
    """
    if name in names.REFUSED:  # Not an AttributeError, whose message vLLM would replace with its own.
        raise ValueError(f"{name} {names.REFUSED[name]}")
    exported = names.NAMES[name].connector if name in names.NAMES else name
    if exported not in _MODULES:
        raise AttributeError(f"{__name__} has no {name!r}; it offers {', '.join({**_MODULES, **names.NAMES})}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[exported]}"), exported)
