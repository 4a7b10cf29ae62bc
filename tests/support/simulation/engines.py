"""Seeded schedules of two whole engines: vLLM's real scheduler with our real connectors, on a simulated clock.

    python -m tests.support.simulation.engines SEED [COUNT]      # One seed is traced.

A seed picks the engines' roles, connectors, cache sizes and scheduler flags, the requests and how they are routed,
and in half of the schedules some faults. A schedule fails unless every answer is right, every request ends, every
block returns, and, without faults, no request fails.
"""

import os
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from unittest.mock import patch

from harness.rig.engine import IS_OLD_VLLM, RequestStatus, RigEngine, expected_output
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import PREFILL
from harness.serving.evidence import handoff_config
from harness.serving.pool import store_config
from tests.support.connectors.multi import multi_config
from tests.support.simulation.runtime import Host, Injected, Runtime
from tests.support.simulation.world import FOREVER, Violation, Weather, replayable, require
from vllm_ascend_kv.metrics import Failure
from vllm_ascend_kv.rendezvous.tickets import Pairing

BLOCK, LONGEST_PROMPT, LONGEST_ANSWER = 16, 160, 24
LEASE, STALL, DEADLINE = 2.0, 8.0, 120.0
OPTIONS = {"lease_seconds": LEASE, "offer_seconds": 2 * LEASE, "stall_seconds": STALL, "host_size": "64KiB"}
MODELS = [("full", "full")] * 3 + [("window",)] + ([] if IS_OLD_VLLM else [("full", "window"), ("full", "state")])
FAULTS = ("abort", "abort", "kill", "freeze", "hang", "hang", "exception", "exception", "weather")


class Engine:
    """A `RigEngine` that steps by itself while it has work, as vLLM's loop does."""

    def __init__(self, runtime, name, role, policy, kinds, recompute_scheduler):
        self.runtime, self.hung, self._is_stepping, self.watchers = runtime, False, False, []
        self.host = runtime.host = Host(name)
        self.ids = {}  # The latest request with each id.
        pick = runtime.random.choice
        config = handoff_config(role, pick(["AscendKVLayerwiseConnector", "AscendKVPullConnector"]), policy, **OPTIONS)
        if has_store := runtime.chance(0.5):
            options = pick([{}, {}, {"load_async": False}, {"use_layerwise": True}])
            store = store_config(
                "consumer" if role == "consumer" else "both", host_size=pick(["2KiB", "64KiB"]), **options
            )
            config = multi_config(*pick([(config, store), (store, config)]))
        flags = {
            "long_prefill_token_threshold": pick([0, 0, 32]),
            "scheduler_reserve_full_isl": pick([True, False]),
            "policy": pick(["fcfs", "fcfs", "priority"]),
        }
        settings = {
            "async_scheduling": pick([False, True]),
            "prefix_caching": pick([False, True]) or (has_store and "state" in kinds),
            "max_batched_tokens": pick([32, 64, 256]),
            "max_num_seqs": pick([2, 4, 16]),
            "num_blocks": len(set(kinds)) * ((LONGEST_PROMPT + LONGEST_ANSWER) // BLOCK + 3) + pick([0, 3, 12]),
        }
        if recompute_scheduler and role == "consumer":
            prefix = "Async" * settings["async_scheduling"]
            flags["scheduler_cls"] = f"vllm_ascend.core.recompute_scheduler.{prefix}RecomputeScheduler"
        elif not recompute_scheduler and runtime.chance(0.25):
            flags["scheduler_cls"] = "vllm_ascend_kv.PausingScheduler"
        self._preempts_at_random = role != "consumer" and not recompute_scheduler and runtime.chance(0.5)
        self.description = f"{name}: {role}, {config}, {flags}, {settings}"
        with patch.dict(os.environ, ASCEND_KV_MAX_STEP_CONTEXT=pick(["100", "300"])):
            self.rig = RigEngine(
                config,
                layers=layers_of(*kinds, heads=1, head_size=2),
                configure=lambda vllm_config: vars(vllm_config.scheduler_config).update(flags),
                **settings,
            )

    @property
    def gone(self):
        return self.host.dead or self.hung

    def call(self, action, *arguments):
        """On the engine's own thread, between steps."""

        def run():
            if not self.hung:
                action(*arguments)
                self._wake()

        run.__name__ = action.__name__
        self.runtime.after(self.runtime.latency(), self.host, run)

    def has_answered(self, request):
        """vLLM itself must be done with the id: it tells its workers of the end, and hears of their last step."""
        name, rig = request.request_id, self.rig
        in_flight = any(name in step.num_scheduled_tokens for step, _ in rig._in_flight)
        return request.is_finished() and not in_flight and name not in rig.scheduler.finished_req_ids

    def abort(self, request):
        if not request.is_finished():
            self.rig.abort(request)

    def _wake(self):
        if not self._is_stepping:
            self._is_stepping = True
            self.runtime.after(0, self.host, self.step)

    def step(self):
        if self.hung:
            return
        try:
            computed = self.rig.step()
        except Exception as error:
            if not isinstance(error, Injected) and not isinstance(error.__cause__, Injected):
                raise
            self.host.stopped_until = FOREVER  # Ending the engine is a right answer to a failed background job.
            return
        for request in list(self.rig.scheduler.running) if self._preempts_at_random else ():
            # As when another request needs a block while this one's last chunk is still running.
            is_ending = request.max_tokens == 1 and request.num_computed_tokens >= request.num_tokens
            if is_ending and self.runtime.chance(0.3):
                self.rig.preempt(request)
                break
        for watcher in list(self.watchers):
            watcher()
        self._is_stepping = self.rig.busy
        if self._is_stepping:
            self.runtime.after(self.runtime.random.random() * (0.05 if computed else 0.15), self.host, self.step)


@dataclass(eq=False)
class Client:
    """One client request, and what a router does with it."""

    name: str
    route: str  # "proxy", "prefill first" or "plain".
    p: Engine
    d: Engine
    prompt: list
    answer_tokens: int
    samples: int
    priority: int

    def __post_init__(self):
        self.on_p, self.on_d, self.has_left = [], [], False
        self.registrations, self.paired = {"prefill": [], "decode": []}, 0

    def start(self):
        invitation = {"transfer": self.name, "callback": "http://127.0.0.1/", "claims": self.samples}
        if self.route == "proxy":
            self.p.call(self.send_prefill, {**PREFILL, "invitation": invitation})
            params = {"do_remote_prefill": True, "invitation": invitation}
            self.d.runtime.after(self.d.runtime.random.choice([0, 0, 0.5]), None, self.d.call, self.send_decode, params)
        elif self.route == "prefill first":
            self.p.call(self.send_prefill, PREFILL)
            self.p.watchers.append(self.pass_ticket)
        else:
            self.d.call(self.send_decode, None)

    def _submit(self, engine, params, max_tokens, requests):
        """Like a client that chooses its ids, it reuses that of a request which has ended."""
        if not self.has_left:
            taken = {name for name, request in engine.ids.items() if not engine.has_answered(request)}
            name = next(name for index in range(1000) if (name := f"cmpl-{index}") not in taken)
            engine.rig.computed_tokens.pop(name, None)
            engine.ids[name] = engine.rig.submit(self.prompt, params, max_tokens, name, priority=self.priority)
            requests.append(engine.ids[name])

    def send_prefill(self, params):
        self._submit(self.p, params, 1, self.on_p)

    def send_decode(self, params):
        for _ in range(self.samples):
            self._submit(self.d, params, self.answer_tokens, self.on_d)

    def pass_ticket(self):
        if self.on_p and self.on_p[0].is_finished():
            self.p.watchers.remove(self.pass_ticket)
            self.d.call(self.send_decode, self.p.rig.returned_params.get(self.on_p[0].request_id))

    def register(self, role, ticket, reply):
        self.registrations[role].append((ticket, reply))
        self.pair()

    def pair(self):
        """As our proxy does. It is called again every second, which is when it tells P to go on waiting."""
        prefills, decodes = self.registrations["prefill"], self.registrations["decode"]
        while decodes and (prefills or self.p.gone or self.has_left):
            decodes.pop()[1](Pairing(prefills[0][0]) if prefills else Failure("router", "P is gone"))
            self.paired += bool(prefills)
        if prefills and (self.paired == self.samples or self.has_left or self.d.gone):
            prefills.pop()[1](Pairing(claims=self.paired))
            self.has_left |= self.paired < self.samples
        elif prefills:
            prefills[0][1](None)

    def leave(self):
        self.has_left = True
        for engine, requests in ((self.p, self.on_p), (self.d, self.on_d)):
            for request in requests:
                engine.call(engine.abort, request)

    @property
    def has_ended(self):
        sides = [(self.p, self.on_p), (self.d, self.on_d)]
        is_sent = self.on_d or self.has_left or self.d.gone or (self.route == "prefill first" and self.p.gone)
        return is_sent and all(engine.gone or all(r.is_finished() for r in requests) for engine, requests in sides)


class Schedule:
    """One seeded run of two engines, their clients and their faults."""

    def __init__(self, seed, trace=None, recompute_scheduler=False):
        self.runtime, self.trace, self._recompute_scheduler = Runtime(seed, trace), trace, recompute_scheduler
        self.seen = Counter()

    def run(self):
        """Returns counts of what happened, so that a test can tell that the schedules reach what they are meant to."""
        runtime, pick = self.runtime, self.runtime.random.choice
        with runtime.installed(), ExitStack() as stack:
            roles = pick([("producer", "consumer")] * 2 + [("both", "both")])
            policy, kinds = pick(["fail", "recompute"]), pick(MODELS)
            self._is_crowded = runtime.chance(0.5)  # Then hardly any two prompts fit a cache together.
            self.engines = [
                Engine(runtime, name, role, policy, kinds, self._recompute_scheduler)
                for name, role in zip("AB", roles, strict=True)
            ]
            for engine in self.engines:
                stack.callback(engine.rig.close)
                if self.trace:
                    self.trace(f"{engine.description}, {kinds}")
            self.clients = {f"c{index}": self._client(f"c{index}", roles) for index in range(pick([2, 4, 8]))}
            runtime.on_register = lambda role, ticket, reply: self.clients[ticket.transfer].register(
                role, ticket, reply
            )
            faults = runtime.random.sample(FAULTS, pick([0, 0, 0, 1, 2, 3]))
            for fault in faults:
                runtime.after(runtime.random.random() * pick([0.1, 0.3, 1.5]), None, self._strike, fault)
            self._run_to_the_end()
            self._check(faults, roles)
        return self.seen

    def _client(self, name, roles):
        random = self.runtime.random
        p, d = random.sample(self.engines, 2) if roles[0] == "both" else self.engines
        length = random.choice([1, 2, BLOCK, BLOCK + 1, LONGEST_PROMPT, *random.sample(range(3, LONGEST_PROMPT), 5)])
        length = random.randrange(LONGEST_PROMPT - 3 * BLOCK, LONGEST_PROMPT) if self._is_crowded else length
        shared = random.choice([0, 0, 0, 2 * BLOCK, length])
        prompt = [7 if index < shared else random.randrange(100, 1000) for index in range(length)]
        route = random.choice(["proxy", "proxy", "prefill first", "prefill first", "plain"])
        d = random.choice([p, d]) if route == "plain" else d
        answer = random.choice([1, 3, LONGEST_ANSWER])
        client = Client(name, route, p, d, prompt, answer, random.choice([1, 1, 1, 3]), random.randrange(3))
        self.runtime.after(random.random() * random.choice([0, 0.2, 1]), None, client.start)
        return client

    def _strike(self, fault):
        runtime, engine = self.runtime, self.runtime.random.choice(self.engines)
        if fault == "abort":
            clients = list(self.clients.values())
            loading = [c for c in clients if any(r.status == RequestStatus.WAITING_FOR_REMOTE_KVS for r in c.on_d)]
            if not loading and runtime.now < 1.5 and runtime.chance(0.95):
                return runtime.after(0.02, None, self._strike, fault)  # Most clients leave during a load.
            leaving = runtime.random.choice(loading or clients)
            leaving.leave()
            retry = replace(leaving, name=f"retry{len(clients)}")
            self.clients[retry.name] = retry
            runtime.after(runtime.random.random() * 0.2, None, retry.start)
        elif fault in ("kill", "freeze"):
            seconds = FOREVER if fault == "kill" else runtime.random.random() * 3 * LEASE
            engine.host.stopped_until = max(engine.host.stopped_until, runtime.now + seconds)
        elif fault == "hang":
            engine.hung = True
        elif fault == "exception":
            engine.host.failing_jobs = runtime.random.choice([1, 3])
        else:
            runtime.weather = Weather(loss=0.2, duplication=0.1, delay=0.1, longest_delay=LEASE, read_error=0.05)

    def _run_to_the_end(self):
        runtime = self.runtime

        def is_over():
            idle = all(engine.gone or not engine.rig.busy for engine in self.engines)
            return idle and all(client.has_ended for client in self.clients.values())

        while runtime.now < 2 or not is_over():
            if runtime.now > DEADLINE:
                states = [
                    f"{c.name} {[r.status.name for r in c.on_p]} {[r.status.name for r in c.on_d]}"
                    for c in self.clients.values()
                ]
                raise Violation(f"a wait has no end: {states}; blocks: {[e.rig.used_blocks for e in self.engines]}")
            runtime.after(1, None, self._remind)
            runtime.run(runtime.now + 1)

    def _remind(self):
        for client in self.clients.values():
            client.pair()

    def _check(self, faults, roles):
        for client in self.clients.values():
            for request in client.on_d:
                tokens = list(request.output_token_ids)
                require(tokens == expected_output(client.prompt, len(tokens)), f"{client.name} got a wrong token")
                is_whole = len(tokens) == client.answer_tokens
                require(is_whole or request.status != RequestStatus.FINISHED_LENGTH_CAPPED, "an answer is cut short")
                require(is_whole or faults, f"{client.name} ended as {request.status.name} with no fault")
                self.seen.update(answers=int(is_whole), errors=int(request.status == RequestStatus.FINISHED_ERROR))
                self.seen.update(preemptions=request.num_preemptions)
        may_miss = faults or roles[0] == "both" or any(client.samples > 1 for client in self.clients.values())
        for engine in self.engines:
            require(may_miss or not engine.rig.metric("misses_total"), "D computed a prompt that P had")
            require(engine.gone or not engine.rig.used_blocks, f"{engine.host} keeps {engine.rig.used_blocks} blocks")
            failures = {key for key in engine.rig._samples if key.startswith("failures_total")}
            failures.discard("failures_total:no_swap_space")
            require(faults or not failures, f"{engine.host} met {failures} with no fault")
            self.seen.update({path: engine.rig.metric("tokens_total", path) for path in ("handoff", "host")})
            self.seen.update(
                restored=engine.rig.metric("restored_tokens_total"), misses=engine.rig.metric("misses_total")
            )


def simulate(seeds, **settings):
    """Runs the schedules, and returns what they saw together. An error names its seed."""
    seen = Counter()
    for seed in seeds:
        with replayable("engines", seed):
            seen.update(Schedule(seed, **settings).run())
    return seen


if __name__ == "__main__":
    first, count = int(sys.argv[1]), int((*sys.argv[2:], 1)[0])
    print(dict(simulate(range(first, first + count)) if count > 1 else Schedule(first, print).run()))
