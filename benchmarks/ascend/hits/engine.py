"""An engine with a store, whose one rank computes nothing."""

import time
from types import SimpleNamespace

from benchmarks.ascend.engines import pattern
from benchmarks.ascend.engines.engine import Engine
from benchmarks.ascend.engines.rank import Rank


class StoreRank(Rank):
    """Its `loaded_at` is when the forward pass could begin. Only a load with `has_pattern` has KV that is not zero."""

    hit_tokens = 0

    def _forward(self, output):
        for request in output.scheduled_new_reqs:
            self._loaded_at = max(time.monotonic(), self._clock.idle_at)
            self.hit_tokens = request.num_computed_tokens
            if self._load.has_pattern and self.hit_tokens:
                loaded = request.prompt_token_ids[: self.hit_tokens + 1]
                pattern.check(self._places(), SimpleNamespace(prompt_token_ids=loaded, block_ids=request.block_ids))
            elif self._load.has_pattern:
                pattern.write(self._places(), request)

    def result(self):
        return self.hit_tokens, self.usage()


class StoreEngine(Engine):
    """Lives in a `Remote`."""

    RANK = StoreRank

    def __init__(self, model, case, kv_config, board):
        super().__init__(model, case, 1, kv_config, f"file://{model}/rendezvous", board, send=lambda _: None)
        self._block_hasher = self._core.request_block_hasher

    def empty_host_tier(self):
        """Not by `reset_cache`, which would also sample the weights. Here those have no contents that last."""
        self._core.scheduler.connector._scheduler.reset()

    def run(self, load, name):
        """Serve that name's prompt until its saves have ended. Returns its hit, the wait for it, and the rank's use."""
        self.begin(load, [name])
        self.serve([None])
        ((hit_tokens, usage),) = self._ranks.each("result")
        return hit_tokens, usage.loaded_at - self._added_at, usage
