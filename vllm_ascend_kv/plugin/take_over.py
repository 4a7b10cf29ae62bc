"""ASCEND_KV_TAKE_OVER: vLLM's factory finds our connectors under the old names, with no configuration edited.

The factory finds a class in its registry, or in the module that `kv_connector_module_path` names. Both keep their
contents, and answer with our class only while the factory resolves a configuration that is taken over. So
vllm-ascend's plugin can register its names before or after ours, and its code still gets its own classes.
"""

import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

import vllm_ascend_kv
from vllm_ascend_kv.options import names
from vllm_ascend_kv.plugin import wire_pages
from vllm_ascend_kv.plugin.calls import arguments_of, is_called_by

_RAY_VARIABLES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def _wanted() -> tuple[str, str]:
    """The name and module path that the factory is resolving, if they are taken over. Otherwise both are empty."""
    config = arguments_of(KVConnectorFactory.get_connector_class).get("kv_transfer_config")
    if config is None:
        return "", ""
    wire_pages.switch_off()
    name, module = config.kv_connector, config.kv_connector_module_path
    return (name, module or "") if names.is_taken_over(name, module, config.kv_connector_extra_config) else ("", "")


class _Registry(dict[str, Any]):
    """Replaces vLLM's registry of class loaders by name, and gives our class for a name that is taken over."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or _wanted() == (name, "")

    def __getitem__(self, name: str) -> Any:
        return (lambda: getattr(vllm_ascend_kv, name)) if _wanted() == (name, "") else super().__getitem__(name)


class _Module(ModuleType):
    """A connector module of vllm-ascend that gives vLLM's factory our class, and every other caller its own."""

    def __getattribute__(self, name: str) -> Any:
        if is_called_by(KVConnectorFactory.get_connector_class) and _wanted() == (name, self.__name__):
            return getattr(vllm_ascend_kv, name)
        return super().__getattribute__(name)


class _EmptyLoader(Loader):
    """Makes a `_Module` for a path that vllm-ascend no longer has."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is no code to run."""


class _SourceLoader(SourceFileLoader):
    """Imports a module as usual, but into a `_Module`."""

    create_module = _EmptyLoader.create_module


class _Finder(MetaPathFinder):
    """An import hook that loads vllm-ascend's connector modules as `_Module`s, and leaves other imports alone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("vllm_ascend."):
            return None
        if (spec := PathFinder.find_spec(name, path)) is None:
            is_wanted = f"{_wanted()[1]}.".startswith(f"{name}.")  # The module itself, or a package above it.
            return ModuleSpec(name, _EmptyLoader(), is_package=True) if is_wanted else None
        if not (names.VLLM_ASCEND_MODULE.fullmatch(name) and isinstance(spec.loader, SourceFileLoader)):
            return None
        spec.loader = _SourceLoader(name, spec.loader.path)
        return spec


def install() -> None:
    if not isinstance(KVConnectorFactory._registry, _Registry):
        KVConnectorFactory._registry = _Registry(KVConnectorFactory._registry)
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for name, module in list(sys.modules.items()):
        if names.VLLM_ASCEND_MODULE.fullmatch(name) and type(module) is ModuleType:
            module.__class__ = _Module
    # Ray starts workers with only the variables that vLLM is told to copy.
    copied = [name for name in os.environ.get(_RAY_VARIABLES, "").split(",") if name]
    os.environ[_RAY_VARIABLES] = ",".join(dict.fromkeys([*copied, names.TAKE_OVER]))
