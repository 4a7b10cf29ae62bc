"""One engine of a store, and timed hits on it."""

import contextlib
import json
import os
import socket
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.ascend.cases import BLOCK_TOKENS, TOKENS, Load
from benchmarks.ascend.deployment import START_SECONDS, Run
from benchmarks.ascend.engines.process import Failed, Remote

TAIL_TOKENS = 16  # After the hit, since every store computes a prompt's last token.
TIMED = Load(1, fragmented=True, tokens=TOKENS + TAIL_TOKENS)
WARM_UP = Load(1, fragmented=True, tokens=TIMED.tokens, moves_bytes=True)
CHECK = Load(1, fragmented=True, tokens=2 * BLOCK_TOKENS + TAIL_TOKENS, moves_bytes=True, has_pattern=True)


def _hang_up_on_everyone(listener, _):
    """All of a master that our store's probe sees."""
    while True:
        listener.accept()[0].close()


def _engine(variables, folder, case, kv_config, board, _):
    from benchmarks.ascend.engines import dense_cache  # Only a prepared process can import these.
    from benchmarks.ascend.hits.engine import StoreEngine

    if case.is_dense:
        dense_cache.install()
    os.environ.update(variables)
    os.chdir(folder)
    return StoreEngine(folder, case, kv_config, board)


class Deployment:
    """Its engine sees `link` when it starts. After any `Failed`, it is good only for closing.

    Timed hits rely on all KV being zero, so `check` must come last.
    """

    def __init__(self, store, case, link, board):
        self._store, self._case, self._link, self._board = store, case, link, board
        self._resources = resources = contextlib.ExitStack()
        folder = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            resources.callback(Remote(partial(_hang_up_on_everyone, listener)).close)
            pool = {"master_server_address": f"127.0.0.1:{listener.getsockname()[1]}", "protocol": "ascend"}
        for name, content in (case.files() | {"mooncake.json": pool | {"metadata_server": "P2PHANDSHAKE"}}).items():
            Path(folder, name).write_text(json.dumps(content))
        variables = {
            link.variable: "1",
            "ASCEND_LOCAL_COMM_RES": link.costs.mode,
            "MOONCAKE_CONFIG_PATH": f"{folder}/mooncake.json",
            "VLLM_RPC_BASE_PATH": folder,  # vllm-ascend's socket for lookups.
        }
        board.reset()
        board.begin(link.costs)
        self._engine = Remote(partial(_engine, variables, folder, case, store.kv_config(case), board))
        resources.callback(self._engine.close)

    def close(self):
        self._resources.close()

    def warm_up(self):
        self._save_and_hit(WARM_UP, "timed")

    def check(self):
        """Raises `Failed` unless a hit in each tier brings the right bytes."""
        self._save_and_hit(CHECK, "checked")

    def time(self, tier, link):
        return self._hit(TIMED, "timed", tier, link)

    def _save_and_hit(self, load, prompt):
        self._ask("run", load, prompt)
        for tier in self._store.tiers:
            self._hit(load, prompt, tier, self._link)

    def _hit(self, load, prompt, tier, link):
        if tier == "pool" and "host" in self._store.tiers:
            self._ask("empty_host_tier")
        self._board.begin(link.costs)
        tokens, seconds, usage = self._ask("run", load, prompt)
        if tokens != load.tokens - TAIL_TOKENS:
            raise Failed(f"a {tier} hit had {tokens} tokens of {load.tokens - TAIL_TOKENS}, in {load}")
        state, needed = self._board.state, self._case.request_bytes(tokens) * (tier == "pool")
        if not needed <= state.bytes <= 1.01 * needed:
            raise Failed(f"the link carried {state.bytes} bytes for a {tier} hit, not {needed}")
        return Run(
            *(1000 * each for each in (seconds, usage.host_seconds, usage.model_thread_seconds)),
            *(usage.device_tasks, 1000 * state.busy_seconds, state.runs, 1000 * usage.core_wait_seconds),
        )

    def _ask(self, method, *arguments):
        self._engine.send(method, *arguments)
        return self._engine.receive(START_SECONDS)
