"""Watches the weights and adapters of one worker, since vLLM tells no connector when they are replaced."""

from __future__ import annotations

import inspect
import logging
import time
import weakref
from typing import TYPE_CHECKING, Any, Protocol

import torch

from vllm_ascend_kv.connectors.identity.fingerprint import expects_weight_updates
from vllm_ascend_kv.connectors.identity.metadata import IdentityQuery, IdentityReport
from vllm_ascend_kv.identity.parameters import WeightSample, grid_digest, leading_digests
from vllm_ascend_kv.identity.tensors import tensors_digest

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager


logger = logging.getLogger("vllm.ascend_kv")

# An update runs between two steps. After a shorter pause than this, sampling would only slow a busy engine down.
UPDATE_SECONDS = 0.01


class ModelWorker(Protocol):
    """What we need of the worker, whose class the platform chooses."""

    model_runner: Any  # Runners have no common base class.

    def get_model(self) -> torch.nn.Module: ...


class ModelWatcher:
    """Notices that a worker's weights or adapters have changed. It only reads them, and only on the model's thread.

    One for each worker, shared by our children of a `MultiConnector`.

    1. At the handshake it takes `first_sample` of the weights.
    2. `begin_step` checks the adapters, and samples the weights again if they may have changed.
    3. `take_reports` hands what it found to the scheduler.
    4. Until a later query acknowledges that report, the steps were planned for the old weights and share no KV.
    """

    def __init__(self, worker: ModelWorker, vllm_config: VllmConfig) -> None:
        self._worker, self._parallel = worker, vllm_config.parallel_config
        self._expects_updates = expects_weight_updates(vllm_config)
        ascend = vllm_config.additional_config or {}
        # These move weights around while the engine runs, which must not look like an update.
        self._experts_move = self._parallel.enable_eplb or {"eplb_config", "expert_offload_config"} & set(ascend)
        self._layers_move = vllm_config.offload_config.prefetch.offload_group_size or ascend.get("layer_sharding")
        self._adapters: dict[int, tuple[weakref.ref[LoRAModel], str]] = {}  # By id, each with its digest.
        self._reports: list[IdentityReport] = []
        self._step = 0
        self._acknowledged = 0  # The latest step whose report the scheduler has received.
        self._weights_changed_in = self._adapters_changed_in = 0  # Step numbers too.
        self._paused_at = 0.0  # When the latest step ended.
        self._reloaded = False
        self._grid = self._sample_grid()
        self.first_sample = self._sample()
        # vLLM's reload and its weight transfer both register a layer's parameters anew.
        self._hook = torch.nn.modules.module.register_module_parameter_registration_hook(self._on_parameter)

    @classmethod
    def of_calling_worker(cls, vllm_config: VllmConfig) -> ModelWatcher | None:
        """The connector API has no handle on the model, but the worker that owns it is the caller of the handshake."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            caller: Any = frame.f_locals.get("self")
            if hasattr(type(caller), "get_model"):
                return cls(caller, vllm_config)
        return None

    def close(self) -> None:
        self._hook.remove()

    @property
    def has_unacknowledged_weights(self) -> bool:
        """Whether the scheduler planned the current step for other weights than those that will compute it."""
        return self._weights_changed_in > self._acknowledged

    @property
    def has_unacknowledged_change(self) -> bool:
        return max(self._weights_changed_in, self._adapters_changed_in) > self._acknowledged

    def begin_step(self, query: IdentityQuery) -> None:
        if query.step == self._step:  # A sibling connector has passed it on already.
            return
        self._step, self._acknowledged = query.step, query.acknowledged
        report = IdentityReport(query.step, self._parallel.rank)
        has_paused = self._expects_updates and time.monotonic() - self._paused_at > UPDATE_SECONDS
        if query.sample_weights or self._reloaded or has_paused:
            before = self._grid
            self._grid = self._sample_grid()
            self._reloaded = False
            if self._grid != before:
                report.weights = self._sample()
                self._weights_changed_in = query.step
        if manager := getattr(self._worker.model_runner, "lora_manager", None):
            report.replaced_adapters = self._replaced_adapters(manager)
            report.adapters_unlike_files = [
                adapter.lora_int_id for adapter in query.adapters if self._differs_from_files(manager, adapter)
            ]
        if report.replaced_adapters:
            self._adapters_changed_in = query.step
        if query.must_report or report.weights or report.replaced_adapters:
            self._reports.append(report)

    def take_reports(self) -> list[IdentityReport]:
        """Called when a step ends."""
        self._paused_at = time.monotonic()
        reports, self._reports = self._reports, []
        return reports

    def _on_parameter(self, *_: object) -> None:
        self._reloaded = True

    def _sample_grid(self) -> str:
        if self._layers_move:  # Samples would differ without an update, so only a reload from another folder shows.
            return self._worker.model_runner.model_config.model
        return grid_digest(self._worker.get_model(), not self._experts_move)

    def _sample(self) -> WeightSample:
        is_first = self._parallel.rank % self._parallel.tensor_parallel_size == 0 and not self._layers_move
        leading = leading_digests(self._worker.get_model()) if is_first else frozenset()
        return WeightSample(self._grid, leading, self._worker.model_runner.model_config.model)

    def _replaced_adapters(self, manager: WorkerLoRAManager) -> list[int]:
        """The ids that now have other content, and not those that vLLM has evicted and loaded again unchanged."""
        replaced = []
        for adapter_id, adapter in manager._adapter_manager.list_adapters().items():
            known, digest = self._adapters.get(adapter_id, (None, ""))
            if known is None or known() is not adapter:
                self._adapters[adapter_id] = weakref.ref(adapter), _adapter_digest(adapter)
                if digest not in ("", self._adapters[adapter_id][1]):
                    replaced.append(adapter_id)
        return replaced

    def _differs_from_files(self, manager: WorkerLoRAManager, request: LoRARequest) -> bool:
        """Loads the files once more in vLLM's own way, since it packs and scales what it keeps."""
        if request.lora_int_id not in manager.list_adapters():
            return False  # vLLM will load these very files.
        try:
            from_files = manager._load_adapter(request)
            manager._adapter_manager._create_merged_loras_inplace(from_files)
        except Exception as error:
            logger.warning("Cannot compare the adapter %r with its files: %r", request.lora_name, error)
            return True
        return _adapter_digest(from_files) != self._adapters[request.lora_int_id][1]


def _adapter_digest(adapter: LoRAModel) -> str:
    return tensors_digest({name: (each.lora_a, each.lora_b, each.scaling) for name, each in adapter.loras.items()})
