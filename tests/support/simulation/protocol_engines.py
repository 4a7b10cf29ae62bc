"""Stand-ins for vLLM and the transport around the real state machines. They check what they see as they go."""

from dataclasses import dataclass, field

from tests.support.simulation.memory import JUNK, NUM_BLOCKS, Memory, cells_of, layouts_of
from tests.support.simulation.world import Process, require
from vllm_ascend_kv.handoff.announcer import Announcer, PrefillChunk
from vllm_ascend_kv.handoff.claims import ClaimBook, ClaimStage
from vllm_ascend_kv.handoff.load import LoadOrder
from vllm_ascend_kv.handoff.loader import Loader
from vllm_ascend_kv.handoff.messages import BlockTable, Describe, Description, OfferKey, RankDescription
from vllm_ascend_kv.handoff.offers import OfferBook
from vllm_ascend_kv.metrics import Failure
from vllm_ascend_kv.transport.messages import Endpoint

FINGERPRINT = {"weights": "same"}


@dataclass(eq=False)
class Request:
    """One request on a simulated P or D."""

    id: str
    key: OfferKey
    tokens: int
    not_before: float  # It queues until then.
    blocks: list[int] = field(default_factory=list, repr=False)
    computed: int = 0  # On D, the local prefix hit.
    outcome: str = ""
    ended_at: float | None = None
    # On P.
    offer: object = field(default=None, repr=False)
    on_finish: object = field(default=None, repr=False)
    finished_at: float | None = None
    # On D.
    order: LoadOrder | None = field(default=None, repr=False)
    reports: dict = field(default_factory=dict, repr=False)


class Engine(Process):
    """A scheduler and its workers."""

    def __init__(self, world, host, boot, shape, worker_type):
        super().__init__(world, f"{host}:1", boot)
        self.shape = shape
        self.workers = [worker_type(self, f"{host}:{2 + i}", layout) for i, layout in enumerate(layouts_of(shape))]
        self.free = list(range(1, NUM_BLOCKS))
        self.open = {}

    def stop_all(self, seconds):
        for process in (self, *self.workers):
            process.stop(seconds)

    def allocate(self, request, tokens):
        while len(request.blocks) * self.shape.block_size < tokens:
            request.blocks.append(self.free.pop(-self.world.random.randint(1, 2)))

    def free_blocks(self, request):
        for worker in self.workers:
            worker.memory.overwrite(request.blocks)
        self.free += request.blocks
        request.blocks = []

    def end(self, request, outcome):
        require(self.open.pop(request.id, None), f"{request.id} was reported twice")
        request.outcome, request.ended_at = request.outcome or outcome, self.world.now
        self.free_blocks(request)

    def to_workers(self, method, *arguments):
        for worker in self.workers:
            self.post(worker, getattr(worker, method), *arguments)

    def busy(self):
        return bool(self.open)


class Worker(Process):
    """One rank of a simulated engine."""

    def __init__(self, engine, address, layout):
        super().__init__(engine.world, address, engine.peer.boot)
        self.engine, self.memory = engine, Memory(layout)


class Prefiller(Engine):
    """P's scheduler, around a real `OfferBook`."""

    def __init__(self, world, boot, shape, chunk_tokens, layer_seconds):
        super().__init__(world, "127.0.0.1", boot, shape, PrefillWorker)
        self.book = OfferBook(self.context, FINGERPRINT)
        self.chunk_tokens, self.layer_seconds = chunk_tokens, layer_seconds
        self._step, self._running_workers = [], 0
        self._between_steps = []

    def add(self, request, claims, hello_to=None):
        self.open[request.id] = request
        request.offer = self.book.add(request.id, request.key, claims, self.world.now, hello_to)
        self.world.after(max(0, request.not_before - self.world.now) + 1e-6, self, self.schedule)
        self.wake()

    def interrupt(self, request, pause):
        """Preempts the request for `pause` seconds, or with None aborts it, when the current step has ended."""
        self._between_steps.append((request, pause))
        self.schedule()

    def _interrupt(self, request, pause):
        if pause is None:
            require(not self.book.finish(request.id, None, self.world.now), "an aborted request is held")
            self.end(request, "aborted")
        elif request.blocks:
            self.book.withdraw(request.id)
            self.free_blocks(request)
            request.computed, request.not_before = 0, self.world.now + pause
            self.world.after(pause + 1e-6, self, self.schedule)

    def schedule(self):
        if self._running_workers:
            return
        while self._between_steps:
            request, pause = self._between_steps.pop()
            if request.id in self.open and request.finished_at is None:
                self._interrupt(request, pause)
        self._release_closed()
        self._step = [r for r in self.open.values() if r.finished_at is None and r.not_before <= self.world.now]
        if self._step:
            self._running_workers = len(self.workers)
            self.to_workers("run", [self._next_chunk(request) for request in self._step])

    def _next_chunk(self, request):
        """One step more follows the chunks, for the token that P samples: a preemption can still come then."""
        start, offer = request.computed, request.offer
        request.computed = min(start + self.chunk_tokens, request.tokens) if start < request.tokens else start + 1
        stop = min(request.computed, request.tokens)
        self.allocate(request, stop)
        if stop == request.tokens or self.world.chance(0.8):
            self.book.promise(request.id)
        chunk = PrefillChunk(request.key.transfer, offer.id, offer.attempt, BlockTable(stop, [list(request.blocks)]))
        return request.key.digest, start, chunk, start < stop and self.book.get(request.id) is offer

    def step_ended(self):
        self._running_workers -= 1
        if self._running_workers:
            return
        for request in self._step:
            if request.computed > request.tokens:
                request.finished_at = self.world.now
                if not self.book.finish(request.id, request.blocks, self.world.now):
                    self.end(request, "finished")
                if request.on_finish:
                    request.on_finish()
        self.schedule()

    def _release_closed(self):
        for offer in self.book.take_closed():
            self.to_workers("forget", offer.id)
            if offer.held is not None:
                require(offer.name in self.open, f"{offer.name} was reported twice")
                self.end(self.open[offer.name], "released")

    def receive(self, sender, message):
        if isinstance(message, Describe):
            self.send(sender, Description(tuple(worker.rank for worker in self.workers)))
        else:
            self.book.receive(sender, message, self.world.now)
            self._release_closed()

    def tick(self):
        self.book.tick(self.world.now)
        self._release_closed()


class PrefillWorker(Worker):
    """One of P's ranks, around a real `Announcer`."""

    def __init__(self, engine, address, layout):
        super().__init__(engine, address, layout)
        self.rank = RankDescription(self.peer, Endpoint("modelled", self.peer, address, 4096), layout)
        self.announcer = Announcer(self.context, len(layout.layers))
        self._jobs = []  # As on a device's stream, nothing overtakes a step.

    def run(self, chunks, layer=0):
        self._jobs = self._jobs or [None]
        seconds = self.engine.layer_seconds * (0.5 + self.world.random.random())
        self.world.after(seconds, self, self._layer_done, chunks, layer)

    def _layer_done(self, chunks, layer):
        layers = self.memory.layout.layers
        is_last = layer + 1 == len(layers)
        announced = range(len(layers)) if is_last else [layer] if self.world.chance(0.8) else []
        for prompt, start, chunk, on_offer in chunks:
            for address, value in self.memory.kv(prompt, layers[layer], *chunk.table.blocks, start, chunk.table.tokens):
                self.memory.cells[address] = value
            if on_offer and announced:
                self.announcer.computed(chunk, announced)
        if not is_last:
            self.run(chunks, layer + 1)
            return
        forgotten, self._jobs = self._jobs[1:], []
        for offer in forgotten:
            self.forget(offer)
        self.post(self.engine, self.engine.step_ended)

    def forget(self, offer):
        if self._jobs:
            self._jobs.append(offer)
        else:
            self.announcer.forget(offer)

    def receive(self, sender, message):
        self.announcer.receive(sender, message, self.world.now)

    def tick(self):
        self.announcer.tick(self.world.now)

    def busy(self):
        return bool(self.announcer._watchers)


class Decoder(Engine):
    """D's scheduler, around a real `ClaimBook`."""

    def __init__(self, world, boot, shape):
        super().__init__(world, "127.0.0.2", boot, shape, DecodeWorker)
        self.book = ClaimBook(self.context, FINGERPRINT)

    def add(self, request, expects_hello=False):
        self.open[request.id] = request
        self.wake()
        return self.book.add(request.id, request.key, self.world.now, self.context.timing.offer, expects_hello)

    def abort(self, request):
        if request.id not in self.open or request.outcome:
            return
        request.outcome = "aborted"
        self.book.release(request.id)
        if request.order:
            self.to_workers("cancel", request.order.claim)
        else:
            self.end(request, "aborted")

    def schedule(self):
        for request in [request for request in self.open.values() if not request.order]:
            claim = self.book.get(request.id)
            if claim.stage in (ClaimStage.MISSED, ClaimStage.FAILED):
                self.book.release(request.id)
                self.end(request, claim.failure.cause if claim.failure else "missed")
            elif claim.stage is ClaimStage.OFFERED and request.not_before <= self.world.now:
                self._load(request, claim)

    def _load(self, request, claim):
        self.allocate(request, request.tokens)
        claim.stage, claim.blocks = ClaimStage.LOADING, request.blocks[request.computed // self.shape.block_size :]
        source = claim.key, claim.id, claim.producer, claim.offer, claim.attempt
        request.order = LoadOrder(request.id, *source, request.computed, request.tokens, [request.blocks], claim.blocks)
        self.to_workers("start", request)

    def load_ended(self, request, worker, failure):
        request.reports[worker] = failure
        if len(request.reports) == len(self.workers):
            self.book.release(request.id)
            self.end(request, next((failure.cause for failure in request.reports.values() if failure), "loaded"))

    def receive(self, sender, message):
        self.book.receive(sender, message, self.world.now)
        self.schedule()

    def tick(self):
        self.book.tick(self.world.now)
        self.schedule()


class DecodeWorker(Worker):
    """One of D's ranks, around a real `Loader`."""

    def __init__(self, engine, address, layout):
        super().__init__(engine, address, layout)
        spread = self.world.random.randrange(4)
        self.loader = Loader(self.context, layout, spread, lambda read: Transfer(self, read), self._ended)
        self.loading = {}

    def start(self, request):
        self.loading[request.id] = request
        self.loader.start(request.order, self.world.now)
        self.wake()

    def cancel(self, claim):
        self.loader.cancel(claim)

    def _ended(self, load):
        order, cells = load.order, self.memory.cells
        request = self.loading.pop(order.request_id, None)
        require(request, f"{order.request_id} was reported twice")
        for layer in () if load.failure else self.memory.layout.layers:
            for address, value in self.memory.kv(order.key.digest, layer, *order.blocks, order.start, order.stop):
                if cells[address] != value:
                    require(False, f"wrong KV was accepted: {cells[address]} for {value}")
        self.post(self.engine, self.engine.load_ended, request, self, load.failure)

    def receive(self, sender, message):
        self.loader.receive(sender, message, self.world.now)

    def tick(self):
        self.loader.tick(self.world.now)

    def busy(self):
        return bool(self.loading)


class Transfer:
    """A one-sided read in parts. Each is taken from P at one time and lands at a later one, cancelled or not."""

    def __init__(self, worker, read):
        self._worker, self._read, self._failure = worker, read, None
        self._source, world = worker.world.processes[read.source.rank.peer.address], worker.world
        cells = cells_of(read.plans)
        self._parts = world.random.randint(1, 2)
        for part in range(self._parts):
            world.after(world.latency(0.05), None, self._take, cells[part :: self._parts])

    def cancel(self):
        self._failure = self._failure or Failure("cancelled", "")

    def _take(self, cells):
        world, source = self._worker.world, self._source
        gone = source.engine.dead or source.peer != self._read.source.rank.peer
        if world.chance(world.weather.read_error) or (gone and world.chance(0.5)):
            self._failure = self._failure or Failure("transport", "the read failed")
        damaged = gone or self._failure  # A dead P's address can answer with its successor's bytes.
        values = [(target, JUNK if damaged else source.memory.cells[address]) for address, target in cells]
        world.after(world.latency(0.05), self._worker, self._land, values)

    def _land(self, values):
        worker, order = self._worker, self._read.load.order
        require(order.request_id in worker.loading, "a read landed in a released block")
        for address, value in values:
            require(worker.memory.block_of(address) in order.targets, "a read landed outside its targets")
            worker.memory.cells[address] = value
        self._parts -= 1
        if not self._parts:
            worker.loader.read_ended(self._read, self._failure, worker.world.now)
