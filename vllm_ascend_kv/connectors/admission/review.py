"""Decides, for all our connectors in one engine, whether a waiting request may go on with the KV that they found.

Every way into the batch passes `Admission.review`: a hand-off, a store hit, a miss, a failed load that is to be
recomputed, a return from preemption. So this is the one place that keeps an engine from computing what it cannot.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

from vllm.platforms import current_platform

from vllm_ascend_kv.connectors import compat
from vllm_ascend_kv.connectors.admission import decode_only
from vllm_ascend_kv.connectors.admission.block_ledger import BlockLedger, Pins
from vllm_ascend_kv.connectors.admission.prefix_hits import PrefixHits
from vllm_ascend_kv.connectors.admission.scheduler_access import SchedulerAccess
from vllm_ascend_kv.connectors.admission.unwritten_blocks import UnwrittenBlocks
from vllm_ascend_kv.connectors.identity.scheduler import IdentityTracker
from vllm_ascend_kv.memory.layout import NULL_BLOCK, CacheGroup
from vllm_ascend_kv.metrics import Recorder

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


logger = logging.getLogger("vllm.ascend_kv")


class Match(NamedTuple):
    """What a connector tells vLLM: the tokens that it will load beyond the local hit, or None to be asked again."""

    tokens: int | None
    is_async: bool = False


WAIT, MISS = Match(None), Match(0)


class Admission:
    """What our connectors in one scheduler share: the block ledger, the identity tracker and the refusals.

    For the scheduler's thread only. A request passes these steps:

    1. `review` lets its match through, makes it wait for room, or refuses it. vLLM may ask many times.
    2. `allocated` enters it in the ledger, and notes an asynchronous load.
    3. `received` notes that the workers have ended that load.
    4. `finished` forgets it. If its load is still out, its blocks stay pinned until step 3.
    """

    def __init__(self, vllm_config: VllmConfig, groups: list[CacheGroup]) -> None:
        self.groups = groups
        self.why_no_prefill = ""  # Empty if this engine can prefill.
        self.computes_first_token = True  # Whether it can compute a prompt of one token, even if it cannot prefill.
        self.in_flight = compat.InFlight(vllm_config)
        self.scheduler = SchedulerAccess(len(groups))
        self.why_no_decode = decode_only.why_no_decode(self.scheduler.engine_config())  # Empty if it can.
        decode_only.require_sound_context_parallelism(self.scheduler.engine_config())
        self.hits = PrefixHits(groups, self.scheduler)
        self.ledger = BlockLedger(vllm_config, groups, self.scheduler.preempts)
        self.identity = IdentityTracker(vllm_config)
        self.spoiled: list[str] = []  # The requests whose KV the latest step leaves wrong: see `_spoiled_by`.
        self._unwritten = UnwrittenBlocks(groups, self.scheduler)
        self._refused: dict[str, str] = {}  # By request id: the reason, until the request ends.
        self._unreported: set[str] = set()  # Loads whose end vLLM waits for.
        self._aborted_loads: dict[str, Pins] = {}  # Loads of ended requests, which may still write to these blocks.
        self._last_output: SchedulerOutput | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._aborted_loads)

    @property
    def why_only_prefills(self) -> str:
        """The reason for which an engine that cannot decode refuses a request."""
        return f"it is no hand-off's prefill, and this engine cannot decode ({self.why_no_decode})"

    def loadable(self, tokens: int) -> int:
        """How many of the first `tokens` tokens to load, so that the next token finds every block that it reads.

        vllm-ascend's kernels read one token more than vLLM's window. Where that token ends a block, loading one token
        less makes vLLM allocate the block.
        """
        if current_platform.device_type == "npu" and any(group.loses_a_block_at(tokens) for group in self.groups):
            can_step_back = not self.why_no_prefill and not any(group.recurrent for group in self.groups)
            return tokens - 1 if can_step_back else tokens
        return tokens

    def review(self, request: Request, local_hit: int, match: Match, recorder: Recorder | None) -> Match:
        """What to tell vLLM. One connector of the engine passes its `recorder`, and that one reports refusals."""
        # Objections come first: for a request that scores its prompt, vLLM 0.35 ignores being told to wait.
        if reason := self._refused.get(request.request_id) or self._objection(request, local_hit, match):
            if recorder is None:
                return MISS  # A partial hit must not win over a sibling's whole one.
            self.refuse(request, "cannot_prefill", reason, recorder)
            role = "prefill" if self.why_no_decode else "decode"
            if self.scheduler.end_with_error(request, f"The {role} engine refuses this request: {reason}."):
                return WAIT
            match = Match(request.num_tokens - local_hit, True)  # A load that will fail, which ends the request.
        if match.tokens is None or request.request_id in self._aborted_loads:
            return WAIT
        may_go_on = self.in_flight.must_not_wait(request) or self.ledger.has_room(request)
        return match if may_go_on else WAIT

    def refuse(self, request: Request, cause: str, reason: str, recorder: Recorder) -> None:
        """The request will end with an error, and none of its tokens is computed."""
        if request.request_id not in self._refused:
            self._refused[request.request_id] = reason
            recorder.record("failures_total", label=cause)
            logger.error("Refusing request %r: %s", request.request_id, reason)

    def _objection(self, request: Request, local_hit: int, match: Match) -> str:
        """Why the engine cannot compute what the hits leave; empty if it can."""
        if self.why_no_decode and not (request.kv_transfer_params or {}).get("do_remote_decode"):
            return self.why_only_prefills
        if not self.why_no_prefill or (request.num_tokens == 1 and self.computes_first_token):
            return ""
        if request.num_tokens == 1:
            need = "its prompt has only one token"
        elif compat.skips_external_kv(request):
            need = "it asks for the whole prompt to be computed, as for prompt log-probabilities"
        elif match.tokens is None or local_hit + match.tokens >= request.num_tokens - 1:
            return ""
        elif request.num_preemptions:
            need = "it was preempted, and its KV could not be kept"
        else:
            need = "no prefill engine has supplied its KV"
        return f"{need}, and this engine cannot prefill ({self.why_no_prefill})"

    def is_refused(self, request: Request) -> bool:
        return request.request_id in self._refused

    def allocated(self, request: Request, loads: bool, is_async: bool) -> None:
        """vLLM has given the request blocks. The other two arguments are about the calling connector alone."""
        self.ledger.admitted(request, loads)
        if loads and is_async:
            self._unreported.add(request.request_id)

    def scheduled(self, output: SchedulerOutput) -> None:
        """Each of our connectors calls this for each step, and only the first call counts."""
        if output is not self._last_output:
            self._last_output = output
            self.in_flight.add(output)
            self.ledger.scheduled(output)
            if unwritten := self._unwritten.left_by(output):
                self.ledger.block_pool.evict_blocks(unwritten)
            self.scheduler.finish(compat.ended_without_notice(output))
            self.spoiled = self._spoiled_by(output) if self.why_no_decode else []
            for request_id in self.spoiled:
                self.ledger.block_pool.evict_blocks(set(self.scheduler.blocks_of(request_id)) - {NULL_BLOCK})

    def _spoiled_by(self, output: SchedulerOutput) -> list[str]:
        """An engine that cannot decode writes no KV in a step of single tokens. Returns the requests that this harms.

        It harms none if each is the last token of a prompt, which D computes itself, and fills no block for the prefix
        cache. Otherwise it may harm all, since they can share that block.
        """
        if any(tokens != 1 for tokens in output.num_scheduled_tokens.values()):
            return []
        step = list(compat.scheduled_requests(output))
        is_harmless = all(
            each.stop >= self.scheduler.request(each.request_id).num_prompt_tokens
            and each.stop % group.block_size
            and not group.recurrent
            for each in step
            for group in self.groups
        )
        return [] if is_harmless else [each.request_id for each in step]

    def received(self, request_ids: set[str]) -> None:
        """These loads have ended. Those of requests that vLLM has forgotten are taken out of the set."""
        self._unreported -= request_ids
        for request_id in request_ids & self._aborted_loads.keys():
            request_ids.remove(request_id)
            self.ledger.unpin(self._aborted_loads.pop(request_id))
            self.scheduler.aborted_load_ended(request_id)

    def finished(self, request: Request) -> None:
        self.ledger.finished(request.request_id)
        self._unwritten.finished(request.request_id)
        self._refused.pop(request.request_id, None)
        self.scheduler.ended(request)
        if request.request_id in self._unreported:
            self._unreported.remove(request.request_id)
            self._aborted_loads[request.request_id] = self.ledger.pin(self.scheduler.blocks_of(request.request_id))
            self.scheduler.forget_aborted_load(request)


def blocks_between(groups: list[CacheGroup], tables: tuple[list[int], ...], start: int, stop: int) -> list[int]:
    """The blocks that a load of these tokens writes."""
    return [
        block for group, table in zip(groups, tables, strict=True) for block in group.loaded_blocks(table, start, stop)
    ]
