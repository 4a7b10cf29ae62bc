"""Drives hand-offs between `RigEngine`s."""

import contextlib
import itertools
import secrets
from functools import partial

from harness.rig.engine import RigEngine, expected_output, run
from harness.serving.engines import random_prompt
from harness.serving.evidence import handoff_config
from vllm_ascend_kv.rendezvous.tickets import Pairing

PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_seeds = itertools.count()


def fresh(length):
    return random_prompt(length, next(_seeds))


@contextlib.contextmanager
def pair(layers, on_p=None, on_d=None, policy="fail", options=None, **both):
    """A P and a D with these layers. `options` go to both connectors, and the other settings to `RigEngine`."""
    config = partial(handoff_config, **options or {})
    with (
        RigEngine(config("producer"), **{"layers": layers, **both, **(on_p or {})}) as p,
        RigEngine(config("consumer", policy=policy), **{"layers": layers, **both, **(on_d or {})}) as d,
    ):
        yield p, d


def warm(engine, prefix, p=None):
    """Returns how many tokens of a longer prompt the engine then has. With `p`, it gets them by a hand-off."""
    engine.submit([*prefix, 5], p and prefill_first(p, [*prefix, 5]), max_tokens=1)
    run(engine)
    probe = engine.submit([*prefix, 6, 7], max_tokens=1)
    hit = engine.scheduler.kv_cache_manager.get_computed_blocks(probe)[1]
    engine.abort(probe)
    run(engine)
    return hit


def prefill_first(p, prompt, **fields):
    """Run the request to P to its end, as vllm-router does, and return the parameters for the request to D."""
    request = p.submit(prompt, PREFILL, max_tokens=1, **fields)
    run(p, until=request.is_finished)
    return p.returned_params[request.request_id]


def both_at_once(p, d, prompt, max_tokens=3, **fields):
    """Submit the requests to P and D, and pair them as our proxy would. Returns P's request and D's.

    What D would tell the proxy about a failure goes into `d.setbacks`.
    """
    invitation, registrations = {"transfer": secrets.token_hex(8), "callback": "http://127.0.0.1/unused"}, {}

    d.setbacks = []

    def submit(engine, params, max_tokens):
        callbacks = handoff_scheduler(engine)._context.callbacks
        callbacks.register = lambda url, role, ticket, answered, pending=None: registrations.update(
            {role: (ticket, answered)}
        )
        callbacks.report = lambda url, setback: engine.setbacks.append(setback.cause)
        try:
            return engine.submit(prompt, {**params, "invitation": invitation}, max_tokens, **fields)
        finally:
            del callbacks.register

    requests = submit(p, PREFILL, 1), submit(d, {"do_remote_prefill": True}, max_tokens)
    registrations["decode"][1](Pairing(registrations["prefill"][0]))
    registrations["prefill"][1](Pairing(claims=1))
    return requests


def handoff_scheduler(engine):
    connector = engine.scheduler.connector
    children = getattr(connector, "_connectors", [connector])
    return next(child._scheduler for child in children if hasattr(child, "LAYERWISE"))


def assert_hands_off(p, d, prompt, local_hit=0):
    """The answer is right, D computed none of what it could load, and every block has returned."""
    before = d.metric("tokens_total", "handoff")
    _, request = both_at_once(p, d, prompt)
    run(p, d)
    assert list(request.output_token_ids) == expected_output(prompt)
    assert d.metric("tokens_total", "handoff") - before == len(prompt) - 1 - local_hit
    assert d.computed_tokens[request.request_id] == 3
    assert (p.used_blocks, d.used_blocks) == (0, 0)
