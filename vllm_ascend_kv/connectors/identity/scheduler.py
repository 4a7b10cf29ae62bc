"""Decides "may this KV be used for this request?" for the hand-off, the store and vLLM's own prefix cache."""

from __future__ import annotations

import logging
import secrets
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec

from vllm_ascend_kv.connectors import engine
from vllm_ascend_kv.connectors.identity import fingerprint
from vllm_ascend_kv.connectors.identity.metadata import IdentityQuery, IdentityReport
from vllm_ascend_kv.connectors.requests import position_delta
from vllm_ascend_kv.identity.adapters import AdapterContent, AdapterFiles, adapter_files, read_adapter
from vllm_ascend_kv.identity.parameters import WeightNames, WeightSample
from vllm_ascend_kv.identity.prompts import RequestScope, scope_of
from vllm_ascend_kv.identity.settings import Effect, deciding
from vllm_ascend_kv.identity.tensors import tensors_digest
from vllm_ascend_kv.threads import DaemonExecutor

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


logger = logging.getLogger("vllm.ascend_kv")

# A smaller adapter is read at once, in a few milliseconds.
BACKGROUND_READ_BYTES = 1 << 21


@dataclass(eq=False)
class _Adapter:
    """What is known about one of vLLM's adapter ids, as long as its files stay as they are."""

    request: LoRARequest
    files: AdapterFiles | None
    content: Future[AdapterContent | None]
    compared_in: int = 0  # The step whose reports say whether the workers hold these files.
    is_unlike_files: bool = False
    # Identifies the adapter while its content is unknown. It is random, so no other engine shares its KV.
    private_name: str = field(default_factory=lambda: f"unknown-{secrets.token_hex(16)}")


@dataclass
class _Arrival:
    """A request that has no scope yet."""

    request: Request
    step: int  # It waits for this step's reports.
    adapter: _Adapter | None
    callbacks: list[Callable[[Request], None]] = field(default_factory=list)


class IdentityTracker:
    """Gives each request its `RequestScope`: the adapter, salt and media that decide its KV beside its tokens.

    One for each scheduler, shared by our children of a `MultiConnector`. For the scheduler's thread only; the thread
    that reads large adapters returns its result through a future.

    1. A request arrives. If its adapter's files are new, they are read, and the workers compare them with what they
       have loaded. If the weights may have changed, the workers sample them. The request waits about one step.
    2. The request gets its scope, from which the hand-off's digest and the store's keys follow.
    3. If the workers report other weights or a replaced adapter, the scopes that were given out become outdated.
    """

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._vllm_config = vllm_config
        self._hashes_media = engine.hashes_media(vllm_config)
        self._expects_updates = fingerprint.expects_weight_updates(vllm_config)
        media = vllm_config.model_config.multimodal_config
        self._media_settings = deciding("MultiModalConfig", Effect.MEDIA, vars(media) if media else {})
        self._processor_settings = fingerprint.processor_settings(vllm_config) if media else {}
        self.has_store = False  # Set by a store that loads prefixes.
        self._is_idle = True  # The latest step computed nothing.
        self._samples: dict[int, WeightSample] = {}  # Each worker's first. Empty if the workers cannot see their model.
        self._names: dict[str, WeightNames] = {}  # By the name at start-up, which a child's options may set.
        self._listeners: list[tuple[str, Callable[[str | None], None]]] = []
        self._next_query = IdentityQuery(step=1, acknowledged=0)
        self._latest_query = self._next_query
        self._latest_output: SchedulerOutput | None = None  # The step that `_latest_query` went with.
        self._acknowledged = 0  # The latest step whose reports have come.
        self._weights_sampled_in = 0  # The step in which the workers sample their weights after a cache reset.
        self._weight_changes = 0
        self._adapters: dict[int, _Adapter] = {}
        self._versions: dict[str, tuple[object, int]] = {}  # By name: the latest adapter, and how many preceded it.
        self._arrivals: dict[int, _Arrival] = {}  # By the request's `id()`, since request ids can repeat.
        # The scopes that are in use, each with the id of its adapter.
        self._scopes: weakref.WeakKeyDictionary[RequestScope, int | None] = weakref.WeakKeyDictionary()

    def on_handshake(self, samples: list[WeightSample | None]) -> None:
        """Take each worker's first sample of its weights. Call it before `subscribe`."""
        self._samples = {rank: sample for rank, sample in enumerate(samples) if sample}

    def subscribe(self, weights: str, is_named: bool, listener: Callable[[str | None], None]) -> None:
        """Call `listener` when scopes become outdated, with the weights' new name if they are what has changed.

        `weights` is their name at start-up, and `is_named` says that it does not come from a checkpoint.
        """
        if self._samples and weights not in self._names:
            folder = None if is_named else fingerprint.checkpoint(self._vllm_config)
            self._names[weights] = WeightNames(weights, self._samples, folder, self._vllm_config.model_config.dtype)
        self._listeners.append((weights, listener))

    def reset(self) -> None:
        """A cache reset usually follows an update, so the workers look at their weights before any new request runs."""
        if self._samples:
            self._next_query.sample_weights = True
            self._weights_sampled_in = self._require_report()

    def close(self) -> None:
        if "_reader" in vars(self):
            self._reader.close()

    # Requests.

    def when_known(self, request: Request, callback: Callable[[Request], None]) -> None:
        """Call back with the request once it has its scope, or else when it ends."""
        if self.try_identify(request):
            callback(request)
        else:
            self._arrivals[id(request)].callbacks.append(callback)

    def try_identify(self, request: Request) -> bool:
        """Give the request its scope if that is possible yet, and return whether it has one. Until then it must wait.

        This may change its cache salt, and runs the callbacks of `when_known`.
        """
        if hasattr(request, "ascend_kv_scope"):
            return True
        if id(request) not in self._arrivals:
            # A script may have called `reload_weights` on an idle engine. A hand-off can still fail once the workers
            # notice, but a store's load cannot, so with a store the workers must report first.
            may_be_stale = self._expects_updates or (self.has_store and self._is_idle)
            step = self._require_report() if may_be_stale else self._weights_sampled_in
            self._arrivals[id(request)] = _Arrival(request, step, self._adapter(request.lora_request))
        return self._settle(self._arrivals[id(request)])

    def finished(self, request: Request) -> None:
        """The request has ended, perhaps before it had a scope."""
        self._run_callbacks(request)

    def _run_callbacks(self, request: Request) -> None:
        if arrival := self._arrivals.pop(id(request), None):
            for callback in arrival.callbacks:
                callback(request)

    def _settle(self, arrival: _Arrival) -> bool:
        """Give the request its scope, unless it still waits for the workers or for its adapter's files."""
        request, adapter = arrival.request, arrival.adapter
        if arrival.step > self._acknowledged:
            return False
        if adapter and (adapter.compared_in > self._acknowledged or not adapter.content.done()):
            return False
        scope = RequestScope(request.cache_salt, media_names=self._media_names(request))
        scope.shifts_positions = bool(position_delta(request)) and not request.mm_features
        if adapter:
            self._name_adapter(scope, adapter, request)
        elif scope.media_names:
            scope.first_release = RequestScope(scope.salt)
        if request.mm_features and self._media_settings:  # The first release's keys left these out.
            scope.first_release = None
        self._scopes[scope] = adapter.request.lora_int_id if adapter else None
        self._separate_in_prefix_cache(request, scope)
        request.ascend_kv_scope = scope  # Everyone reads it through `identity.prompts.scope_of`.
        self._run_callbacks(request)
        return True

    def _media_names(self, request: Request) -> dict[str, str]:
        """A name for each media item whose identifier in vLLM does not cover all that decides its KV."""
        names = {}
        for item in request.mm_features:
            if not self._hashes_media and item.data is not None:  # vLLM has only numbered it.
                names[item.identifier] = tensors_digest([item.data.get_data(), self._media_settings])
            elif settings := self._media_settings | self._processor_settings:
                names[item.identifier] = tensors_digest([item.identifier, settings])
        return names

    def _separate_in_prefix_cache(self, request: Request, scope: RequestScope) -> None:
        """vLLM's block hashes know an adapter by its name, and neither the weights nor a shift of positions.

        A stale local hit would reach other engines under the new identity, so each change adds to the request's salt.
        """
        version = 0
        if lora := request.lora_request:
            latest, version = self._versions.get(lora.lora_name, (scope.adapter, 0))
            version += latest != scope.adapter
            self._versions[lora.lora_name] = scope.adapter, version
        changes = self._weight_changes, version, position_delta(request) if scope.shifts_positions else 0
        if any(changes):
            request.cache_salt = tensors_digest([scope.salt, changes])
            request.block_hashes = []
            request.update_block_hashes()

    # Adapters.

    @cached_property
    def _reader(self) -> DaemonExecutor:
        return DaemonExecutor("adapters")

    def _adapter(self, lora: LoRARequest | None) -> _Adapter | None:
        """What is known of the request's adapter. If its files are new, start to read and compare them."""
        if lora is None:
            return None
        known = self._adapters.get(lora.lora_int_id)
        folder = fingerprint.adapter_folder(lora)
        files = adapter_files(folder) if folder else None
        # Once the files are deleted, nothing can be loaded in place of what they held.
        if known and known.request.lora_path == lora.lora_path and files in (None, known.files):
            if known.is_unlike_files or files is None:  # The files cannot show a reload then, so ask the workers.
                known.compared_in = self._require_report()
            return known
        content: Future[AdapterContent | None] = Future()
        if files and files.size > BACKGROUND_READ_BYTES:
            content = self._reader.submit(lambda: read_adapter(files))
        else:
            content.set_result(files and read_adapter(files))
        adapter = self._adapters[lora.lora_int_id] = _Adapter(lora, files, content)
        self._compare(adapter)
        return adapter

    def _compare(self, adapter: _Adapter) -> None:
        """Have the workers compare the adapter that they hold with its files, in the next step."""
        adapter.is_unlike_files = False
        adapter.compared_in = self._require_report()
        if adapter.files and self._samples:
            folder = str(adapter.files.weights.parent)  # Not a hub id, which vLLM would download again.
            self._next_query.adapters.append(msgspec.structs.replace(adapter.request, lora_path=folder))

    def _name_adapter(self, scope: RequestScope, adapter: _Adapter, request: Request) -> None:
        lora, content = request.lora_request, adapter.content.result()
        if content is None or adapter.is_unlike_files:
            scope.adapter = adapter.private_name if self._samples else scope_of(request).adapter
            return
        settings = fingerprint.adapter_settings(self._vllm_config, lora)
        scope.adapter = tensors_digest([content.digest, settings])
        if not settings:
            scope.first_release = RequestScope(scope.salt, [lora.lora_name, content.first_release_digest])

    # Steps.

    def _require_report(self) -> int:
        """Have the workers report on the next step. Returns its number, or 0 if they cannot see their model."""
        self._next_query.must_report = True
        return self._next_query.step if self._samples else 0

    def query(self, scheduler_output: SchedulerOutput) -> IdentityQuery | None:
        """The query that goes with this step. Each of our connectors asks for it, and all get the same one."""
        if self._latest_output is not scheduler_output:
            self._latest_output = scheduler_output
            self._is_idle = not scheduler_output.total_num_scheduled_tokens
            self._latest_query = self._next_query
            self._latest_query.acknowledged = self._acknowledged
            self._next_query = IdentityQuery(self._latest_query.step + 1, acknowledged=0)
        return self._latest_query if self._samples else None

    def receive(self, reports: list[IdentityReport]) -> None:
        """Take the reports of all workers on one step."""
        self._acknowledged = max(report.step for report in reports)
        samples = {report.rank % len(self._samples): report.weights for report in reports if report.weights}
        replaced = {adapter_id for report in reports for adapter_id in report.replaced_adapters}
        unlike = {adapter_id for report in reports for adapter_id in report.adapters_unlike_files}
        for adapter_id in (replaced | unlike) & self._adapters.keys():
            self._note_adapter_change(self._adapters[adapter_id], adapter_id in replaced, adapter_id in unlike)
        renamed = {first_name: names.update(samples) for first_name, names in self._names.items() if samples}
        if samples:
            self._weight_changes += 1
            logger.info("The weights have changed, and are now known as %s", " and ".join(renamed.values()))
        if samples or replaced:
            for scope, its_adapter in self._scopes.items():
                scope.is_outdated |= bool(samples) or its_adapter in replaced
            for first_name, listener in self._listeners:
                listener(renamed.get(first_name))
        for arrival in list(self._arrivals.values()):
            self._settle(arrival)

    def _note_adapter_change(self, adapter: _Adapter, is_replaced: bool, is_unlike_files: bool) -> None:
        name = adapter.request.lora_name
        if is_replaced and name in self._versions:
            self._versions[name] = None, self._versions[name][1]
        if is_unlike_files and not is_replaced:
            adapter.is_unlike_files = True
            logger.warning("The adapter %r differs from its files, and shares no KV until it is loaded again", name)
        if is_replaced:
            adapter.private_name = f"unknown-{secrets.token_hex(16)}"
            self._compare(adapter)
