"""The store's scheduler half. It owns the host tier's index, and decides what workers fetch, load and save.

A hit is claimed only once its blocks are in the host tier, checked and held, so a load cannot fail.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from vllm_ascend_kv.connectors import compat, engine, kvpp
from vllm_ascend_kv.connectors.admission.review import MISS, WAIT, Admission, Match
from vllm_ascend_kv.connectors.identity.fingerprint import fingerprint
from vllm_ascend_kv.connectors.store.events import KVEvents
from vllm_ascend_kv.connectors.store.metadata import StoreMetadata, TierDescription
from vllm_ascend_kv.connectors.store.policies import hit_policies
from vllm_ascend_kv.memory.layout import NULL_BLOCK
from vllm_ascend_kv.metrics import Recorder
from vllm_ascend_kv.options.connectors import StoreOptions
from vllm_ascend_kv.options.mooncake_json import pool_settings
from vllm_ascend_kv.store.fetcher import Fetcher
from vllm_ascend_kv.store.jobs import CopyJob, DeviceBlock
from vllm_ascend_kv.store.policies import Progress, Snapshot
from vllm_ascend_kv.store.pool.lookup import PoolFinder
from vllm_ascend_kv.store.pool.mooncake import MooncakePool
from vllm_ascend_kv.store.pool.objects import ObjectCatalog
from vllm_ascend_kv.store.pool.pages import page_sizes
from vllm_ascend_kv.store.request import HitRules, StoreRequest
from vllm_ascend_kv.store.saver import Saver
from vllm_ascend_kv.store.step import StepJobs
from vllm_ascend_kv.store.swap import SwapSpace
from vllm_ascend_kv.store.tier import HostTierState

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request


logger = logging.getLogger("vllm.ascend_kv")


class StoreScheduler:
    """Decides what the workers fetch, load and save. For the scheduler's thread only.

    1. `match` asks the pool for what the host tier lacks, and the request waits while the workers fetch it. The hit is
       then the longest prefix in the host tier.
    2. `allocated` orders the copy of that hit to the device.
    3. `build` orders the saving of the blocks that each step fills, and hands all orders to the workers.
    4. `receive` ends the jobs that the workers report, which frees their slots and blocks.
    5. `swap_out` keeps a preempted request's KV in the host tier, from which it returns through step 1.
    6. `finished` saves the request's last full blocks and forgets it.

    Unless it is `keyed`, it finds and saves no prefixes, and only swaps preempted requests out and in.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        admission: Admission,
        options: StoreOptions,
        recorder: Recorder,
        keyed: bool = True,
    ) -> None:
        self._vllm_config, self._admission = vllm_config, admission
        self._options, self._recorder = options, recorder
        self._policies, self._keyed = hit_policies(vllm_config, kv_cache_config), keyed
        self._snapshots = [policy for policy in self._policies if isinstance(policy, Snapshot)]
        self._has_replay = any(group.replayed for group in admission.groups)
        # At a boundary, the model runner copies the state to the next block before a load within the step could land.
        # And KVPP broadcasts a layer to the other ranks before that layer's hook.
        self.loads_async = options.load_async or bool(self._snapshots) or kvpp.is_on(vllm_config)
        # With drafts, the accepted state lies in one of several scratch blocks, and only the model runner knows which.
        has_scratch_states = vllm_config.speculative_config and any(group.recurrent for group in admission.groups)
        self._can_swap = options.restore and not has_scratch_states
        self._hashes_media = engine.hashes_media(vllm_config)
        self.events = KVEvents(vllm_config, kv_cache_config)
        self._fetcher: Fetcher | None = None
        self._requests: dict[str, StoreRequest] = {}
        self._loaded: set[str] = set()  # Requests that have not run since our load.
        self._running: set[StoreRequest] = set()

    def on_handshake(self, workers: list[TierDescription]) -> None:
        """Make the host tier's index, whose size only the workers know, and connect to the pool."""
        options = self._options
        catalog = None
        sharers = {worker.rank: worker.sharers for worker in workers}
        if any(sharers.get(rank) != ranks for ranks in sharers.values() for rank in ranks):
            raise RuntimeError("the workers disagree about who shares the host tier; turn 'share_host_tier' off")
        is_shared = any(len(ranks) > 1 for ranks in sharers.values())
        self._tier = HostTierState(self._policies, [worker.capacity for worker in workers], is_shared, self.events)
        self._swap = SwapSpace(self._tier)
        self._layouts = {worker.rank: worker.layout for worker in workers}
        pages = page_sizes([worker.layout for worker in workers], bool(self._snapshots))
        self._rules = HitRules(
            self._policies, pages, compat.draft_lookahead(self._vllm_config), self._admission.loadable
        )
        self._fingerprint: dict[str, str] = {}  # Empty without a pool.
        if self._keyed and (settings := pool_settings(options)):
            self._fingerprint = fingerprint(self._vllm_config, options)
            if self._has_replay:  # What follows a replayed window is not quite what other engines compute.
                self._fingerprint["bounded_replay"] = "True"
            catalog = self._tier.step.catalog = ObjectCatalog(self._fingerprint, self._layouts, pages)
            if options.load:
                pool = MooncakePool(settings, engine.host_address(options))
                pool.open()
                self._fetcher = Fetcher(
                    self._tier, PoolFinder(pool, catalog, options.lookup_seconds), options, self._recorder
                )
        self._saver = Saver(self._tier, self._admission.ledger, catalog, options, self._recorder)
        if self._keyed:
            summary = "The store's host tier has %d blocks, in memory that %d rank(s) share. Hits end every %d tokens."
            logger.info(summary, self._tier.index.capacity, len(workers[0].sharers), self._policies[0].alignment)
        self._admission.identity.has_store |= self._keyed and bool(options.load)
        is_named = catalog is None or options.weights_id is not None
        self._admission.identity.subscribe(self._fingerprint.get("weights", ""), is_named, self._on_change)

    def _on_change(self, weights: str | None) -> None:
        """The weights have changed and `weights` is their new name, or else an adapter has been replaced."""
        self._tier.index.clear()  # The latest steps may have saved new KV under the old keys.
        self._tier.step.drop_publishes()
        for state in self._requests.values():
            state.has_keys &= not state.scope.is_outdated
        if weights and self._fingerprint:
            catalog = ObjectCatalog(self._fingerprint | {"weights": weights}, self._layouts, self._rules.page_sizes)
            self._tier.step.catalog = catalog
            if self._fetcher:
                self._fetcher.finder.catalog = catalog

    @property
    def has_work(self) -> bool:
        return bool(self._tier.jobs)

    @property
    def will_free_blocks(self) -> bool:
        return bool(self._saver.leaving)

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.finder.close()

    def reset(self) -> None:
        """Empty the host tier, and save nothing that running requests have computed. The shared pool stays."""
        self._tier.index.clear()
        for state in self._requests.values():
            self._stop_running(state)
            self._release(state)
            state.lookup = None
            state.has_keys &= not state.request.num_computed_tokens

    def _state(self, request: Request) -> StoreRequest:
        """The request's state. It is made on first use, as some of vllm-ascend's schedulers announce no request."""
        if request.request_id not in self._requests:
            state = self._requests[request.request_id] = StoreRequest(request, self._rules)
            state.has_keys &= self._keyed and (self._hashes_media or not request.mm_features)
        return self._requests[request.request_id]

    # Loading.

    def may_load(self, request: Request) -> bool:
        wanted = self._options.load or (self._options.restore and request.num_preemptions)
        return bool(wanted) and not compat.skips_external_kv(request)

    def match(self, request: Request, local_hit: int) -> Match:
        state = self._state(request)
        self._preempted(state)
        state.needs_replay = False
        may_wait = not self._admission.in_flight.must_not_wait(request)
        is_arriving = self._swap.is_arriving(request.request_id)
        if may_wait and (state.saves or is_arriving or (state.awaited and state.awaited.filling)):
            return WAIT
        tokens = None if is_arriving else self._swap.restorable(request, local_hit)
        if tokens is not None and (may_wait or not any(each.can_resume(tokens) for each in self._snapshots)):
            state.local, state.loads_async = local_hit, may_wait
            return Match(tokens - local_hit, may_wait) if tokens > local_hit else MISS
        self._swap.release(request.request_id)
        if not may_wait or not state.has_keys or not self.may_load(request):
            return MISS
        if local_hit < state.local and state.asked_pool:  # vLLM has evicted blocks that the lookup left out.
            state.asked_pool, state.fetched_from = False, None
        state.local, state.loads_async = local_hit, self.loads_async
        # A prefill engine supplies the whole prompt, so only what host memory has in full is worth taking from here.
        params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        has_prefiller = params.get("do_remote_prefill") and not params.get("prefill_failed")
        expects_handoff = has_prefiller and not request.num_preemptions
        # A replay is a short prefill, which a hand-off spares the engine.
        if self._has_replay and (expects_handoff or self._admission.why_no_prefill):
            return MISS
        if self._fetcher and not state.asked_pool and not expects_handoff and not self._fetcher.poll_lookup(state):
            return WAIT
        tokens = state.longest_hit(self._tier.index.get)
        # The pool may hold the prompt under the keys that the first release gave it.
        if (state.asked_pool or state.has_first_release_keys) and state.try_other_keys(tokens):
            return self.match(request, local_hit)
        if tokens <= local_hit or (expects_handoff and tokens < state.longest_hit(lambda key: True)):
            return MISS
        # A fetch or a save may still be filling part of the hit. This is where a pool hit waits for its bytes.
        state.awaited = next((entry for _, entry in self._tier.entries(state, tokens) if entry.filling), None)
        state.needs_replay = self._has_replay
        return WAIT if state.awaited else Match(tokens - local_hit, state.loads_async)

    def needs_replay(self, request: Request) -> bool:
        return self._state(request).needs_replay and not self._admission.is_refused(request)

    def allocated(self, request: Request, blocks: KVCacheBlocks, external_tokens: int) -> None:
        state = self._state(request)
        if external_tokens:
            tokens = state.local + external_tokens
            tables = blocks.get_block_ids()
            if request.request_id in self._swap:
                found = self._swap.entries(request, state.local, tokens)
            else:
                found = self._tier.entries(state, tokens)
            moves = [
                DeviceBlock(entry.key.group, tables[entry.key.group][at], entry.slot, entry.is_fetched)
                for at, entry in found
            ]
            job = self._tier.jobs.open([entry for _, entry in found])
            waiter = request.request_id if state.loads_async else ""
            self._tier.step.loads.append(CopyJob(job, [move for move in moves if move.block != NULL_BLOCK], waiter))
            self._loaded.add(request.request_id)
            pooled = self.pooled_tokens(request, external_tokens)
            self._recorder.record("tokens_total", pooled, "pool")
            self._recorder.record("tokens_total", external_tokens - pooled, "host")
            if request.num_preemptions:
                self._recorder.record("restored_tokens_total", external_tokens)
        self._release(state)

    def pooled_tokens(self, request: Request, external_tokens: int) -> int:
        """How many of the tokens that the request loads came to the host tier from the pool."""
        state = self._state(request)
        if state.fetched_from is None:
            return 0
        return min(external_tokens, max(0, state.local + external_tokens - state.fetched_from))

    def _release(self, state: StoreRequest) -> None:
        """Give back the host slots that were held for the request while it waited."""
        held, state.held = state.held, []
        state.awaited = None
        self._tier.index.release(held)
        self._swap.release(state.request.request_id)

    def swap_out(self, request: Request, tables: tuple[list[int], ...], tokens: int) -> bool:
        """Keep the KV of a request that is about to be preempted."""
        if not self._options.restore:
            return False
        state = self._state(request)
        state.progress.stop = tokens
        if self._can_swap and self._swap.swap_out(state, tables, tokens):
            return True
        self._recorder.record("failures_total", label="no_swap_space")
        reason = "the host tier is full; raise 'host_size'" if self._can_swap else "it has drafts and recurrent state"
        logger.warning("The KV of the preempted request %r cannot be kept: %s", request.request_id, reason)
        return False

    def has_swapped_out(self, request_id: str) -> bool:
        return request_id in self._swap

    # Steps.

    def build(self, output: SchedulerOutput) -> StoreMetadata:
        for request_id in output.preempted_req_ids or ():
            if request_id in self._requests:
                self._preempted(self._requests[request_id])
        runs_after_load = []
        for request_id, admitted, _, start, stop in compat.scheduled_requests(output):
            if (state := self._requests.get(request_id)) is None:
                continue
            if admitted:
                self._start_running(state, start)
            if request_id in self._loaded:
                self._loaded.remove(request_id)
                runs_after_load.append(stop - start)
            state.has_keys &= request_id not in self._admission.spoiled
            state.progress.start, state.progress.stop = start, stop
            if self._snapshots:
                state.progress.checkpoints = compat.state_checkpoints(output, request_id)
            # Later positions hold guesses: drafts, or a token that is not sampled yet.
            self._saver.save(state, min(stop, state.request.num_tokens))
        if self._fetcher:
            self._fetcher.next_step()
        step = StoreMetadata(**vars(self._tier.step))
        self._tier.step = StepJobs()
        step.longest_run = max(output.num_scheduled_tokens.values(), default=0)
        step.shortest_run_after_load = min(runs_after_load, default=0)
        step.idle = not self._running and not step.longest_run
        self._recorder.record("host_blocks", len(self._tier.index))
        return step

    def _start_running(self, state: StoreRequest, start: int) -> None:
        request = state.request
        # The last token had not run before, and `stop` may count rejected drafts.
        recomputed = min(state.progress.stop, request.num_tokens - 1) - start
        if recomputed > 0 and request.num_preemptions:
            self._recorder.record("recomputed_tokens_total", recomputed)
        state.tables = self._admission.scheduler.live_tables(request.request_id)
        state.progress = Progress(prefill=request.num_tokens)
        state.saved = [0] * len(self._policies)
        self._running.add(state)

    def receive(self, output: KVConnectorOutput) -> None:
        if output.kv_connector_worker_meta:
            self._tier.jobs.receive(output.kv_connector_worker_meta.jobs)

    def _preempted(self, state: StoreRequest) -> None:
        """If the request was running, it has been preempted: hold what the host tier has of it for its return."""
        if state.tables is None:
            return
        self._saver.count_unsaved(state, min(state.progress.stop, state.request.num_tokens))
        self._stop_running(state)
        state.local = 0
        state.asked_pool = False
        state.fetched_from = None
        if self._options.restore and state.has_keys and (tokens := state.longest_hit(self._tier.index.get)):
            state.held = [entry for _, entry in self._tier.entries(state, tokens)]
            self._tier.index.hold_again(state.held)

    def _stop_running(self, state: StoreRequest) -> None:
        state.tables = None
        self._running.discard(state)
        if state.saves:
            self._saver.leaving.add(state)

    def finished(self, request: Request, tables: tuple[list[int], ...]) -> None:
        if (state := self._requests.get(request.request_id)) is None:
            return
        if state.tables is not None:
            state.tables = self._admission.scheduler.live_tables(request.request_id)  # Empty if it was just preempted.
            state.progress.has_ended = True
            tokens = min(state.progress.stop, max(request.num_prompt_tokens, request.num_tokens - 1))
            self._saver.save(state, tokens)
            self._saver.count_unsaved(state, tokens)
        self._forget(request.request_id)

    def _forget(self, request_id: str) -> None:
        self._loaded.discard(request_id)
        if state := self._requests.pop(request_id, None):
            self._stop_running(state)
            self._release(state)
            if state.lookup:
                state.lookup.answer.cancel()
