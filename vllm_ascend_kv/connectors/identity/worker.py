"""Watches the weights and adapters of one worker, since vLLM tells no connector when they are replaced."""

import inspect
import logging
import time
import weakref
from typing import Any

import torch

from vllm_ascend_kv.connectors.identity.fingerprint import expects_weight_updates
from vllm_ascend_kv.connectors.identity.metadata import IdentityQuery, IdentityReport
from vllm_ascend_kv.identity.parameters import WeightSample, grid_digest, leading_digests
from vllm_ascend_kv.identity.tensors import tensors_digest

logger = logging.getLogger("vllm.ascend_kv")

# An update runs between two steps. After a shorter pause than this, sampling would only slow a busy engine down.
UPDATE_SECONDS = 0.01


class ModelWatcher:
    """One for each worker, shared by our children of a `MultiConnector`. It only reads, and on the model's thread."""

    def __init__(self, worker: Any, vllm_config: Any) -> None:
        self._worker, self._parallel = worker, vllm_config.parallel_config
        self._expects_updates = expects_weight_updates(vllm_config)
        ascend = vllm_config.additional_config or {}
        # These move weights around while the engine runs, which must not look like an update.
        self._experts_move = self._parallel.enable_eplb or {"eplb_config", "expert_offload_config"} & set(ascend)
        self._layers_move = vllm_config.offload_config.prefetch.offload_group_size or ascend.get("layer_sharding")
        self._adapters: dict[int, tuple[weakref.ref[Any], str]] = {}  # By id: vLLM's `LoRAModel`, and its digest.
        self._answers: list[IdentityReport] = []
        self._step = self._weights_changed_in = self._adapters_changed_in = self._heard = 0
        self._paused_at, self._reloaded = 0.0, False
        self._grid = self._sample_grid()
        self.first_sample = self._sample()
        # vLLM's reload and its weight transfer both register a layer's parameters anew.
        self._hook = torch.nn.modules.module.register_module_parameter_registration_hook(self._on_parameter)

    @classmethod
    def of_calling_worker(cls, vllm_config: Any) -> "ModelWatcher | None":
        """The connector API has no handle on the model, but the worker that owns it is the caller of the handshake."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            caller = frame.f_locals.get("self")
            if hasattr(type(caller), "get_model"):
                return cls(caller, vllm_config)
        return None

    def close(self) -> None:
        self._hook.remove()

    @property
    def has_unheard_weights(self) -> bool:
        """Whether the scheduler planned the current step for other weights than those that will compute it."""
        return self._weights_changed_in > self._heard

    @property
    def has_unheard_change(self) -> bool:
        return max(self._weights_changed_in, self._adapters_changed_in) > self._heard

    def begin_step(self, question: IdentityQuery) -> None:
        if question.step == self._step:
            return
        self._step, self._heard = question.step, question.heard
        answer = IdentityReport(question.step, self._parallel.rank)
        has_paused = self._expects_updates and time.monotonic() - self._paused_at > UPDATE_SECONDS
        if question.sample_weights or self._reloaded or has_paused:
            self._reloaded, before, self._grid = False, self._grid, self._sample_grid()
            if self._grid != before:
                answer.weights, self._weights_changed_in = self._sample(), question.step
        if manager := getattr(self._worker.model_runner, "lora_manager", None):
            answer.replaced_adapters = self._replaced_adapters(manager)
            answer.adapters_unlike_files = [
                adapter.lora_int_id for adapter in question.adapters if self._differs_from_files(manager, adapter)
            ]
        if answer.replaced_adapters:
            self._adapters_changed_in = question.step
        if question.must_answer or answer.weights or answer.replaced_adapters:
            self._answers.append(answer)

    def take_answers(self) -> list[IdentityReport]:
        """Called when a step ends."""
        answers, self._answers, self._paused_at = self._answers, [], time.monotonic()
        return answers

    def _on_parameter(self, *_: object) -> None:
        self._reloaded = True

    def _sample_grid(self) -> str:
        if self._layers_move:  # Then only a reload from another folder shows.
            return self._worker.model_runner.model_config.model
        return grid_digest(self._worker.get_model(), not self._experts_move)

    def _sample(self) -> WeightSample:
        is_first = self._parallel.rank % self._parallel.tensor_parallel_size == 0 and not self._layers_move
        leading = leading_digests(self._worker.get_model()) if is_first else frozenset()
        return WeightSample(self._grid, leading, self._worker.model_runner.model_config.model)

    def _replaced_adapters(self, manager: Any) -> list[int]:
        """An adapter that vLLM evicts and loads again with the same content is not replaced."""
        replaced = []
        for number, adapter in manager._adapter_manager.list_adapters().items():
            known, digest = self._adapters.get(number, (None, ""))
            if known is None or known() is not adapter:
                self._adapters[number] = weakref.ref(adapter), _adapter_digest(adapter)
                if digest not in ("", self._adapters[number][1]):
                    replaced.append(number)
        return replaced

    def _differs_from_files(self, manager: Any, request: Any) -> bool:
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


def _adapter_digest(adapter: Any) -> str:
    return tensors_digest({name: (each.lora_a, each.lora_b, each.scaling) for name, each in adapter.loras.items()})
