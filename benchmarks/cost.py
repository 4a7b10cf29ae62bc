"""What one request or peer costs the others, at a usual size and at ten times it.

Usage: python -m benchmarks.cost [waiting] [pausing] [lookups] [peers] [proxy]

Engines are vLLM's real scheduler in this process, around the harness's fake model. Times are CPU times, so that a busy
machine distorts them less; compare them within one run.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import time
import tracemalloc
from types import SimpleNamespace
from unittest import mock

import zmq

from harness.rig import engine as rig
from harness.rig.fake_model import layers_of
from harness.rig.handoffs import handoff_scheduler
from harness.rig.stores import serve, store_engine, store_scheduler
from harness.serving.engines import random_prompt
from harness.serving.evidence import handoff_config
from harness.serving.pool import PoolServers, store_config
from vllm_ascend_kv.control.channel import Channel, Peer
from vllm_ascend_kv.control.trust import Trust
from vllm_ascend_kv.handoff.messages import Confirm, HandoffMessage
from vllm_ascend_kv.proxy import replies
from vllm_ascend_kv.proxy.errors import ErrorReply
from vllm_ascend_kv.proxy.requests import ClientRequest
from vllm_ascend_kv.proxy.routes import COMPLETIONS

MIB = 1 << 20
LONGEST_PROMPT = 140_000
TINY = layers_of("full", heads=1, head_size=2)


def decode_engine(**settings):
    """The proxy never pairs its requests with a P."""
    engine = rig.RigEngine(handoff_config("consumer"), layers=TINY, **settings)
    handoff_scheduler(engine)._context.callbacks.register = lambda *_: None
    return engine


def submit_waiting(engine, prompts):
    invitations = ({"transfer": str(index), "callback": "http://127.0.0.1/unused"} for index in range(len(prompts)))
    pairs = zip(prompts, invitations, strict=True)
    return [engine.submit(prompt, {"do_remote_prefill": True, "invitation": each}) for prompt, each in pairs]


def cpu_ms(call, clock=time.thread_time):
    began = clock()
    call()
    return (clock() - began) * 1000


def waiting():
    yield "Requests that wait for P", "Cached prefix", "D's step, ms", "Added, ms", "Added for each, µs"
    no_model = {"run_layer": lambda *_: None, "prefix_hashes": lambda *_: None, "next_token": lambda *_: 5}
    with (
        mock.patch.object(rig._model_config(0), "max_model_len", LONGEST_PROMPT),
        mock.patch.multiple(rig, MAX_MODEL_LEN=LONGEST_PROMPT, **no_model),
    ):
        for count, cached in (200, 0), (200, 12_800), (200, 128_000), (2000, 12_800):
            settings = {"block_size": 128, "num_blocks": 1200, "max_batched_tokens": 16384}
            with decode_engine(**settings) as alone, decode_engine(**settings) as crowded:
                prefix = list(range(cached))
                for engine in alone, crowded:
                    engine.submit([*prefix, 7], max_tokens=1)
                    rig.run(engine)
                    engine.submit([9, 9, 9], max_tokens=500)
                submit_waiting(crowded, [prefix + [index] * 200 for index in range(count)])
                pairs = [(cpu_ms(alone.step), cpu_ms(crowded.step)) for _ in range(101)]
            without, step = map(statistics.median, zip(*pairs, strict=True))
            yield count, cached, step, step - without, (step - without) / count * 1000


def pausing():
    yield "Long requests that wait for P", "Steps for 8 short requests behind them", "Largest batch"

    def configure(config):
        config.scheduler_config.scheduler_cls = "vllm_ascend_kv.PausingScheduler"

    for count in 0, 20, 200:
        with (
            mock.patch.dict(os.environ, ASCEND_KV_MAX_STEP_CONTEXT="1000"),
            decode_engine(configure=configure, max_batched_tokens=512) as d,
        ):
            short = [d.submit(random_prompt(20), max_tokens=30)]
            submit_waiting(d, [random_prompt(990, seed) for seed in range(count)])
            short += [d.submit(random_prompt(20, seed), max_tokens=30) for seed in range(1, 8)]
            steps = largest = 0
            while not all(request.is_finished() for request in short):
                steps, largest = steps + d.step(), max(largest, len(d.scheduler.running))
        yield count, steps, largest


def lookups():
    yield "Lookups at once", "Answered in time", "Calls to the master", "CPU for each answer, µs", "Pool suspended"
    prompt = random_prompt(8 * 16 + 1)
    with PoolServers(size="64MB") as servers:
        with store_engine(servers.config(), layers=TINY) as writer:
            serve(writer, prompt)
        for count in 1000, 10_000:
            with store_engine(store_config(master=servers.address, host_size="1MiB"), layers=TINY) as engine:
                scheduler = store_scheduler(engine)
                state = scheduler._state(engine.submit(prompt))
                finder, keys = scheduler._fetcher.finder, list(state.keys(0).values())
                with mock.patch.object(finder.pool, "suspend", wraps=finder.pool.suspend) as suspend:
                    began, burst = time.process_time(), [finder.start([keys]) for _ in range(count)]
                    for lookup in burst:
                        while not lookup.answer.done() and not finder.gives_up(lookup):
                            time.sleep(0.001)
                        lookup.answer.cancel()
                    seconds = time.process_time() - began
                hits = sum(not each.answer.cancelled() and len(each.answer.result()) == len(keys) for each in burst)
                yield count, hits, finder._calls, seconds / max(hits, 1) * 1e6, "Yes" if suspend.called else "No"


def peers():
    yield "Peers", "CPU to send and receive a message, µs", "Ratio"
    costs = {count: message_cost(count) for count in (64, 640, 2048)}
    for count, cost in costs.items():
        yield count, cost, cost / costs[64]


def message_cost(count):
    """Each peer is a port of one receiving socket, and gets one message in each round."""
    with (
        contextlib.closing(Channel(HandoffMessage, "127.0.0.1", None, Trust(None))) as channel,
        zmq.Context() as context,
        context.socket(zmq.PULL) as inbox,
    ):
        inbox.rcvtimeo = 30_000
        everyone = [Peer(f"127.0.0.1:{inbox.bind_to_random_port('tcp://127.0.0.1')}") for _ in range(count)]

        def one_round():
            for peer in everyone:
                channel.send(peer, Confirm("claim", 0))
            for _ in everyone:
                inbox.recv()

        return statistics.median(cpu_ms(one_round, time.process_time) for _ in range(20_480 // count)) / count * 1000


def proxy():
    yield "Through the proxy", "Outcome", "6 MiB, ms", "60 MiB, ms", "Peak memory at 60 MiB, in bodies"
    fields = b"".join(b',"%06x":0' % number for number in range(MIB // 11))
    cases = {
        "A text prompt": (take_request, b'{"prompt":"%s"}', b"word " * (MIB // 5)),
        "A prompt of token ids": (take_request, b'{"prompt":[%s1]}', b"12345," * (MIB // 6)),
        "Unknown fields": (take_request, b'{"prompt":"hi"%s}', fields),
        "Empty tools": (take_request, b'{"tools":[%s{}]}', b"{}," * (MIB // 3)),
        "One event": (take_event, b'data: {"choices":[%s0]}\n\n', b"-1.2345," * (MIB // 8)),
    }
    for name, (take, frame, mebibyte) in cases.items():
        small, large = (frame % (mebibyte * size) for size in (6, 60))
        times = [min(cpu_ms(lambda: take(data)) for _ in range(3)) for data in (small, large)]  # noqa: B023
        tracemalloc.start()
        outcome, peak = take(large), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield name, outcome, *times, peak / len(large)


def take_request(body):
    try:
        request = ClientRequest(COMPLETIONS, body)
    except ErrorReply as error:
        return str(error.status)
    request.prompt(), request.prefill_body({"a": 1}), request.decode_body({"a": 1})
    return "Passed"


def take_event(event):
    async def iter_any():
        for start in range(0, len(event), MIB // 4):  # What asyncio reads at a time.
            yield event[start : start + MIB // 4]

    async def relay():
        async for events in replies.whole_events(SimpleNamespace(iter_any=iter_any)):
            replies.split_before_cut(events), replies.starts_the_answer(events), replies.needs_editing(events)

    asyncio.run(relay())
    return "Passed"


def cell(value):
    return f"{value:,.2f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value


def main():
    sections = {section.__name__: section for section in (waiting, pausing, lookups, peers, proxy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    names = parser.parse_args().sections or list(sections)
    if unknown := set(names) - sections.keys():
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    tables = [list(sections[name]()) for name in names]  # Printed last, after the libraries' logs.
    for heading, *rows in tables:
        print()
        for row in heading, ["---"] * len(heading), *rows:
            print("| " + " | ".join(map(cell, row)) + " |")


if __name__ == "__main__":
    main()
