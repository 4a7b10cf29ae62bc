"""Checks a --kv-transfer-config with the parsers that the connectors use."""

import difflib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

import msgspec

from vllm_ascend_kv.doctor.findings import Finding, Severity
from vllm_ascend_kv.options import names
from vllm_ascend_kv.options.connectors import HandoffOptions, StoreOptions, handoff_options, store_options, takes_over
from vllm_ascend_kv.options.mooncake_json import PoolSettings, pool_settings
from vllm_ascend_kv.options.parsing import OptionError, logger
from vllm_ascend_kv.store.pool.master import live_master

TOPIC = "configuration"
ROLES = ("kv_producer", "kv_consumer", "kv_both")
# Older guides have these keys. vLLM 0.23 takes them and 0.35 refuses them, whatever the connector.
DROPPED_KEYS = {"kv_buffer_size", "kv_rank", "kv_parallel_size", "kv_ip"}


class _TransferConfig(msgspec.Struct):
    """The fields of vLLM's `KVTransferConfig` that are checked, so that the doctor need not import vLLM."""

    kv_connector: str
    kv_role: str | None = None
    kv_connector_module_path: str | None = None
    kv_connector_extra_config: dict[str, Any] = {}


class Configuration:
    """What a --kv-transfer-config means. `handoff` has its hand-off's options and `pool` its pool's, if it has them."""

    def __init__(
        self, text: str | None, has_vllm_ascend: bool, vllm: tuple[int, ...] = (), mooncake: tuple[int, ...] = ()
    ) -> None:
        self.handoff = HandoffOptions()
        self.pool: PoolSettings | None = None
        self.findings: list[Finding] = []
        self._has_vllm_ascend = has_vllm_ascend
        self._vllm, self._mooncake = vllm, mooncake
        self._takes_over = False
        with self._reporting("The environment"):
            self._takes_over = takes_over()
        if self._takes_over:
            self._add("note", f"{names.TAKE_OVER} is on: the old connector names select this package's connectors.")
        if text is not None:
            with self._reporting("--kv-transfer-config"):
                self._check(json.loads(text))

    @contextmanager
    def _reporting(self, subject: str) -> Iterator[None]:
        """Turn what would stop an engine into a problem, and what it would log into notes."""
        log = BufferingHandler(capacity=1000)
        logger.addHandler(log)
        try:
            yield
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            self._add("problem", f"{subject}: {error}", "Correct it, or the engine will not start.")
        finally:
            logger.removeHandler(log)
            notes = [record.getMessage() for record in log.buffer if record.levelno >= logging.WARNING]
            self.findings += [note for text in notes if (note := Finding("note", TOPIC, text)) not in self.findings]

    def _add(self, status: Severity, summary: str, remedy: str = "") -> None:
        self.findings.append(Finding(status, TOPIC, summary, remedy))

    def _check(self, given: Any) -> None:
        config = msgspec.convert(given, _TransferConfig)
        name, extra, role = config.kv_connector, config.kv_connector_extra_config, config.kv_role
        for key in given.keys() - set(config.__struct_fields__):
            if nearest := difflib.get_close_matches(key, config.__struct_fields__, n=1, cutoff=0.8):
                raise OptionError(f"unknown key {key!r}; did you mean {nearest[0]!r}?")
            if key in HandoffOptions.__struct_fields__ + StoreOptions.__struct_fields__:
                raise OptionError(f"{key!r} belongs in 'kv_connector_extra_config'")
        if self._vllm >= (0, 35) and (dropped := sorted(given.keys() & DROPPED_KEYS)):
            raise OptionError(f"this vLLM no longer has {', '.join(map(repr, dropped))}, and no connector needs it")
        if role not in ROLES:
            raise OptionError(f"'kv_role' must be one of {', '.join(ROLES)}, not {role!r}")
        if name in names.REFUSED and config.kv_connector_module_path == names.PACKAGE:
            raise OptionError(f"{name} {names.REFUSED[name]}")
        if name == "MultiConnector":
            for child in msgspec.convert(extra.get("connectors"), list[Any]):
                with self._reporting("A connector of MultiConnector"):
                    self._check(child)
        elif self._is_ours(config):
            with self._reporting(name):
                self._check_options(config)

    def _is_ours(self, config: _TransferConfig) -> bool:
        """Whether vLLM would load this package's connector. If not, adds a finding that says whose it would load."""
        name, module, extra = config.kv_connector, config.kv_connector_module_path, config.kv_connector_extra_config
        if name not in names.NAMES:
            nearest = difflib.get_close_matches(name, names.NAMES, n=1, cutoff=0)[0]
            status: Severity = (
                "problem" if module == names.PACKAGE or name.lower().startswith("ascendkv") else "warning"
            )
            remedy = names.advice(name, module, extra) if name in names.REFUSED else ""
            self._add(status, f"{name} is not a connector of this package.", remedy or f"The nearest one is {nearest}.")
            return False
        if module == names.PACKAGE or (not module and name in names.registered(self._has_vllm_ascend)):
            return True
        if self._takes_over and names.is_taken_over(name, module, extra) and (self._has_vllm_ascend or not module):
            return True
        status = "note" if names.other_back_end(name, extra) else "warning"
        summary = f"This selects the {name} of {module or names.NAMES[name].owner}."
        self._add(status, summary, names.advice(name, module, extra))
        return False

    def _check_options(self, config: _TransferConfig) -> None:
        name, extra = config.kv_connector, config.kv_connector_extra_config
        connector = names.counterpart(name, extra)
        if connector != names.STORE:
            self.handoff = handoff_options(config)
        elif pool := pool_settings(store_options(config)):
            self.pool = pool
            if pool.tenant_id != "default" and () < self._mooncake < (0, 3, 12):
                raise OptionError("'tenant_id' needs Mooncake 0.3.12 or later")
            self._check_master(pool.master_server_address)
        selects = "" if name == connector else f" It selects this package's {connector}."
        self._add("ok", f"The options of {name} are valid.{selects}")
        if self._has_vllm_ascend and extra.keys() & {"prefill", "decode"}:
            summary = "vllm-ascend refuses 'prefill' and 'decode' sizes that do not match, or do not divide evenly."
            self._add("warning", summary, "Remove both keys.")

    def _check_master(self, address: str) -> None:
        try:
            leader = live_master(address)
        except OSError as error:
            summary = f"The pool's master at {address} does not answer, so every pool lookup would miss: {error}"
            self._add("warning", summary, "Start mooncake_master there, or correct its address.")
        else:
            self._add("ok", f"The pool's master at {leader} accepts connections.")
