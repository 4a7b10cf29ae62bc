"""Seeded schedules for the hand-off protocol. A seed decides everything, its kind of schedule included.

python -m tests.support.simulation.protocol SEED          prints every event of one schedule
python -m tests.support.simulation.protocol FIRST COUNT   runs many
"""

import collections
import functools
import sys

from tests.support.simulation.memory import NUM_BLOCKS, Shape
from tests.support.simulation.protocol_engines import Decoder, Prefiller, Request
from tests.support.simulation.world import FOREVER, TICK_SECONDS, TIMING, Violation, Weather, World, replayable, require
from vllm_ascend_kv.handoff.messages import OfferKey

NOTICE_SECONDS = 15.0  # A dead or frozen peer is noticed within this time.
SLACK = 2 * TICK_SECONDS + 0.5


class Schedule:
    """No faults, so every load must succeed."""

    must_succeed = True
    horizon = 30.0

    def __init__(self, seed, trace=None):
        self.world = World(seed, trace)
        self.world.encodes = seed % 37 == 0
        self.pick, self.uniform = self.world.random.choice, self.world.random.uniform
        self.shapes = self._shape(), self._shape()
        self.pace = self.pick((4, 7, 100)), self.layer_seconds()
        self.prefillers, self.decoders = [], []
        self.prefills, self.decodes = [], []
        self.start_prefiller()
        self.start_decoder()
        for job in range(self.pick((1, 1, 2))):
            self.world.after(job * self.uniform(0, 2), None, self.submit, job)
        self.plan_faults()

    def _shape(self):
        tp, pp = self.pick(((1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (2, 1), (1, 2), (1, 2), (2, 2), (4, 1)))
        return Shape(tp, pp, self.pick((2, 4)), self.pick((False, True)))

    def layer_seconds(self):
        return self.pick((0.01, 0.2))

    def queue_seconds(self):
        return self.pick((0, 0, 0, 2))

    def plan_faults(self):
        pass

    def start_prefiller(self):
        self.p = Prefiller(self.world, f"boot{len(self.prefillers)}", self.shapes[0], *self.pace)
        self.prefillers.append(self.p)

    def start_decoder(self):
        self.d = Decoder(self.world, f"boot{len(self.decoders)}", self.shapes[1])
        self.decoders.append(self.d)

    def submit(self, job):
        """A ticket follows the prefill, a hello answers a metaserver, and our proxy pairs simultaneous requests."""
        world, p, key, tokens = (
            self.world,
            self.p,
            OfferKey(f"t{job}", f"prompt{job}"),
            self.world.random.randint(1, 11),
        )
        rendezvous = self.pick(("ticket", "hello", "proxy"))
        repeats, claims = self.pick(((1, 1), (1, 1), (1, 2), (2, 1))) if rendezvous == "proxy" else (1, 1)
        for repeat in range(repeats):
            request = Request(f"p{job}.{repeat}", key, tokens, world.now + self.queue_seconds())
            if rendezvous == "ticket":
                request.on_finish = functools.partial(self.ask_decoder, f"d{job}", request, p)
            world.after(0.01, p, self.add_prefill, p, request, claims, self.d.peer if rendezvous == "hello" else None)
        for child in range(0 if rendezvous == "ticket" else repeats * claims):
            self.ask_decoder(f"d{job}.{child}", request, p if rendezvous == "proxy" else None)

    def add_prefill(self, p, request, claims, hello_to):
        self.prefills.append((p, request))
        p.add(request, claims, hello_to)

    def ask_decoder(self, name, prefill, p):
        world, d = self.world, self.d
        request = Request(name, prefill.key, prefill.tokens, world.now + self.queue_seconds())
        request.computed = self.pick((0, 0, (prefill.tokens - 1) // d.shape.block_size)) * d.shape.block_size

        def add_decode():
            self.decodes.append((d, request))
            claim = d.add(request, expects_hello=p is None)
            if p:
                world.after(0.02, d, lambda: d.book.found(claim, p.peer, world.now))

        world.after(0, d, add_decode)

    def interrupt_prefill(self, pause):
        if self.prefills:
            p, request = self.pick(self.prefills)
            self.world.after(0, p, p.interrupt, request, pause)

    def abort_decode(self):
        if self.decodes:
            d, request = self.pick(self.decodes)
            self.world.after(0, d, d.abort, request)

    def run(self):
        self.world.run(self.horizon)
        for engine in self.prefillers + self.decoders:
            if not engine.dead:
                require(not engine.open, f"a request never ended: {list(engine.open.values())}")
                require(sorted(engine.free) == list(range(1, NUM_BLOCKS)), "a block never returned")
                self._require_nothing_remembered(engine)
        outcomes = [request.outcome or "died" for _, request in self.decodes]
        require(not self.must_succeed or set(outcomes) == {"loaded"}, f"a load failed without a fault: {outcomes}")
        return outcomes

    def _require_nothing_remembered(self, engine):
        machines = [engine.book, *(getattr(w, "loader", None) or w.announcer for w in engine.workers)]
        for machine in machines:
            for name, value in vars(machine).items():
                is_kept = name in ("_fingerprint", "_failed", "_producers")  # Constant, or with a limit.
                if isinstance(value, dict | list) and value and not is_kept:
                    raise Violation(f"{type(machine).__name__}.{name} leaks {value}")


class Slow(Schedule):
    """Minutes of prefill or of queueing, which are no fault either."""

    horizon = 2000.0

    def layer_seconds(self):
        return self.pick((0.1, 15))

    def queue_seconds(self):
        return self.pick((0, 0, 130))


class Outage(Schedule):
    """One lasting fault on a sound network, so the stated bounds apply to the second."""

    must_succeed = False
    horizon = 120.0

    def queue_seconds(self):
        return self.pick((0, 0, 0, 9))

    def plan_faults(self):
        fault = self.pick((self.lose_prefiller, self.lose_rank, self.lose_decoder, self.preempt, self.abort))
        self.world.after(self.uniform(0.05, self.pick((0.2, 1.5))), None, fault)

    def expect(self, seconds, condition, problem):
        self.world.after(seconds, None, lambda: require(condition(), f"too late: {problem}"))

    def expect_ended(self, seconds, requests, problem):
        self.expect(seconds, lambda: all(request.ended_at is not None for request in requests), problem)

    def lose_prefiller(self):
        self.p.stop_all(FOREVER)
        met = [request for request in self.d.open.values() if self.d.book.get(request.id).producer]
        self.expect_ended(NOTICE_SECONDS, met, "D did not notice P's death")
        self.expect_ended(TIMING.offer + SLACK, list(self.d.open.values()), "D still waits for P's hello")

    def lose_rank(self):
        """P's other ranks go on answering, though they can compute no more. In the end vLLM kills such an engine."""
        rank = self.pick(self.p.workers)
        rank.stop(FOREVER)
        loads = [load for worker in self.d.workers for load in worker.loader._loads.values()]
        readers = [self.d.open[load.order.request_id] for load in loads if rank.peer in (load._ranks or ())]
        unready = [request for request in readers if not self.p.book.status(0) or self._is_prefilling(request)]
        self.expect_ended(NOTICE_SECONDS, unready, "D did not notice that one of P's ranks froze")
        self.world.after(NOTICE_SECONDS + 1, None, self.p.stop_all, FOREVER)

    def _is_prefilling(self, request):
        prefills = [prefill for prefill in self.p.open.values() if prefill.offer.id == request.order.offer]
        return any(prefill.computed < prefill.tokens for prefill in prefills)

    def lose_decoder(self):
        self.d.stop_all(FOREVER)
        claimed = [r for r in self.p.open.values() if r.finished_at is not None and not r.offer.unclaimed]
        self.expect_ended(TIMING.lease + SLACK, claimed, "P did not notice D's death")

    def preempt(self):
        for request in list(self.p.open.values()):
            self.p.interrupt(request, 40)
        loading = [request for request in self.d.open.values() if request.order]
        self.expect_ended(TIMING.resume + 2 * SLACK, loading, "D keeps blocks for a preempted request")

    def abort(self):
        aborted = list(self.d.open.values())
        claims = {self.d.book.get(request.id).id for request in aborted}
        for request in aborted:
            self.d.abort(request)
        self.expect_ended(0.2, aborted, "D keeps an aborted request")
        self.expect(0.2, lambda: not any(claims & r.offer.leases.keys() for r in self.p.open.values()), "P's lease")


class Chaos(Schedule):
    """Several faults at once, on a bad network that calms down in the end."""

    must_succeed = False
    calm_at = 40.0
    horizon = calm_at + 90

    def layer_seconds(self):
        return self.pick((0.02, 0.3))

    def plan_faults(self):
        pick, world = self.pick, self.world
        world.weather = Weather(
            pick((0, 0.05, 0.3)), pick((0, 0.2)), pick((0.01, 0.1, 0.4)), pick((0.3, 2, 14)), pick((0, 0, 0, 0.05))
        )
        world.after(self.calm_at, None, self.calm_down)
        faults = (self.preempt,) * 5 + (self.abort_prefill, self.abort_decode, self.freeze, self.freeze, self.crash)
        for _ in range(pick((0, 1, 2, 3, 4))):
            world.after(self.uniform(0, pick((0.3, 2, 4))), None, pick(faults))

    def preempt(self):
        self.interrupt_prefill(self.pick((0, 0, 0, 1, 25)))

    def calm_down(self):
        self.world.weather = Weather()

    def abort_prefill(self):
        self.interrupt_prefill(None)

    def freeze(self):
        engine, seconds = self.pick((self.p, self.d)), self.pick((1, 9, 12))
        self.pick((engine.stop_all, engine.stop, self.pick(engine.workers).stop))(seconds)

    def crash(self):
        engine, restart = self.pick(((self.p, self.start_prefiller), (self.d, self.start_decoder)))
        if not engine.dead:
            engine.stop_all(FOREVER)
            self.world.after(self.pick((0, 3)), None, restart)


KINDS = (Chaos,) * 33 + (Outage,) * 8 + (Schedule,) * 8 + (Slow,)


def run(seeds, trace=None):
    """Counts the outcomes of D's requests, by kind of schedule. A failure names its seed."""
    outcomes = collections.Counter()
    for seed in seeds:
        kind = KINDS[seed % len(KINDS)]
        with replayable("protocol", seed):
            outcomes.update((kind.__name__, outcome) for outcome in kind(seed, trace).run())
    return outcomes


if __name__ == "__main__":
    first, *count = map(int, sys.argv[1:])
    for (kind, outcome), number in sorted(
        run(range(first, first + sum(count or [1])), None if count else print).items()
    ):
        print(f"{kind:9}{outcome:12}{number}")
