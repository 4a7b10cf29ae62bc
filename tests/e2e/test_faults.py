"""Real engines and real signals, with the default time limits. One P serves a D of each failure policy."""

import contextlib
import http.client
import json
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.serving.engines import Engine, assert_same_answer, complete, free_port, start_all
from harness.serving.evidence import (
    assert_drained,
    assert_handed_off,
    eventually,
    fresh_prompt,
    handoff_config,
    loaded_tokens,
)
from harness.serving.proxy import Proxy
from tests.support.routers.metaserver import Metaserver

pytestmark = pytest.mark.full
POLICIES = ("fail", "recompute")
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
NOTICED_SECONDS, ANSWERED_SECONDS = 15, 30
SIGNALS = pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    trace, switch = folder / "trace", folder / "switch"
    env = {"TAMPER_SWITCH": switch, "ASCEND_KV_SECRET": "shared"}

    def engine(role, policy="fail"):
        first = free_port()  # A restarted engine gets the same control ports.
        config = handoff_config(role, "Tampered", policy, trace_file=str(trace), ports=f"{first}-{first + 20}")
        config["kv_connector_module_path"] = "tests.support.connectors.tampered"
        chunks = "--max-num-batched-tokens", 128, "--long-prefill-token-threshold", 16
        return Engine("gqa", config, *(chunks if role == "producer" else ()), env=env)

    with contextlib.ExitStack() as stack:
        engines = start_all(Engine("gqa"), engine("producer"), *(engine("consumer", policy) for policy in POLICIES))
        reference, p, *ds = map(stack.enter_context, engines)
        proxy_env = {"ASCEND_KV_SECRET": "shared"}
        yield SimpleNamespace(
            reference=reference,
            p=p,
            d=dict(zip(POLICIES, ds, strict=True)),
            proxy={
                policy: stack.enter_context(Proxy([p.url], [d.url], proxy_env))
                for policy, d in zip(POLICIES, ds, strict=True)
            },
            trace=trace,
            switch=switch,
        )


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def outcome(url, prompt, **fields):
    """The answer or the HTTP status, and when it came."""
    try:
        return complete(url, prompt, timeout=120, **fields), time.monotonic()
    except urllib.error.HTTPError as error:
        return error.code, time.monotonic()


def ticket_for(site, prompt):
    return {
        "kv_transfer_params": complete(site.p.url, prompt, max_tokens=1, kv_transfer_params=PREFILL)[
            "kv_transfer_params"
        ]
    }


def crawl(site):
    site.trace.write_text("")
    site.switch.write_text("crawl")


def transfers_under_way(site):
    events = map(json.loads, site.trace.read_text().splitlines(keepends=True)[:-1])
    return len({event["transfer"] for event in events if event["event"] == "received"})


def recover(site, engine, fault):
    site.switch.write_text("")
    if fault == signal.SIGKILL:
        engine.restart()
    else:
        engine.signal(signal.SIGCONT)
    for policy, d in site.d.items():
        eventually(lambda policy=policy: site.proxy[policy].metric("ascend_kv_proxy_engine_up") == 2)
        assert_handed_off(site.proxy[policy].url, d, site.reference, fresh_prompt(100))
    assert_drained(site.p, *site.d.values())


@SIGNALS
def test_p_stops_before_during_and_after_the_transfer(site, threads, fault):
    ticketed = {policy: (prompt := fresh_prompt(100), ticket_for(site, prompt)) for policy in POLICIES}
    decoding, doomed = [], []
    for d in site.d.values():
        prompt, before = fresh_prompt(100), loaded_tokens(d)
        decoding.append((prompt, threads.submit(outcome, d.url, prompt, max_tokens=150, **ticket_for(site, prompt))))
        eventually(lambda d=d, before=before: loaded_tokens(d) > before)

    def send(policy, url, prompt, **fields):
        doomed.append((policy, url, prompt, threads.submit(outcome, url, prompt, **fields)))

    crawl(site)
    for policy in POLICIES:
        send(policy, site.proxy[policy].url, fresh_prompt(1000))
    eventually(lambda: transfers_under_way(site) == 2)
    site.p.signal(fault)
    stopped = time.monotonic()
    for policy, (prompt, ticket) in ticketed.items():
        send(policy, site.d[policy].url, prompt, **ticket)
        send(policy, site.proxy[policy].url, fresh_prompt(100))

    try:
        for d in site.d.values():
            eventually(lambda d=d: d.metric("ascend_kv_failures_total", cause="peer_silent"), NOTICED_SECONDS)
        for policy, url, prompt, future in doomed:
            answer, when = future.result()
            assert when - stopped < ANSWERED_SECONDS
            if policy == "fail":
                assert answer == (500 if url == site.d[policy].url else 503)
            else:
                assert_same_answer(answer, complete(site.reference.url, prompt))
        for prompt, future in decoding:
            assert_same_answer(future.result()[0], complete(site.reference.url, prompt, max_tokens=150))
        assert_drained(*site.d.values())
        assert "KV hand-off failed: transfer=" in site.d["fail"].log()
    finally:
        recover(site, site.p, fault)


@SIGNALS
def test_d_stops_at_first_contact_and_in_the_middle(site, threads, fault):
    victim, expired = site.d["fail"], site.p.metric("ascend_kv_expired_leases_total")
    crawl(site)
    in_the_middle = threads.submit(outcome, site.proxy["fail"].url, prompt := fresh_prompt(400))
    eventually(lambda: transfers_under_way(site) == 1)
    victim.signal(fault)
    stopped = time.monotonic()
    try:
        site.switch.write_text("")
        ticket_for(site, fresh_prompt(100))  # The router cannot deliver this one.
        first_contact = threads.submit(outcome, site.proxy["fail"].url, fresh_prompt(100))
        assert_handed_off(site.proxy["recompute"].url, site.d["recompute"], site.reference, prompt)
        assert site.p.metric("ascend_kv_held_blocks") > 0, "the other D was served only after the holds had ended"
        for future in (in_the_middle, first_contact):
            status, when = future.result()
            assert status in (502, 503, 504) and when - stopped < ANSWERED_SECONDS
        assert_drained(site.p, seconds=ANSWERED_SECONDS)
        assert site.p.metric("ascend_kv_expired_leases_total") > expired
    finally:
        recover(site, victim, fault)


@pytest.mark.parametrize("policy", POLICIES)
def test_clients_leave_while_others_reuse_the_blocks(site, threads, policy):
    d, proxy, expired = site.d[policy], site.proxy[policy], site.p.metric("ascend_kv_expired_leases_total")

    def leave(length, when):
        with contextlib.closing(http.client.HTTPConnection(proxy.url.removeprefix("http://"))) as connection:
            body = {"prompt": fresh_prompt(length), "max_tokens": 900, "ignore_eos": True, "stream": True}
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            when(connection)

    for length, when in [
        (1000, lambda _: time.sleep(0.01)),
        (1000, lambda _: eventually(lambda: transfers_under_way(site))),
        (20, lambda connection: connection.getresponse().read(1)),
    ]:
        crawl(site)
        leave(length, when)
        site.switch.write_text("")
        prompts = [fresh_prompt(100) for _ in range(3)]
        for prompt, answer in zip(prompts, threads.map(lambda each: complete(proxy.url, each), prompts), strict=True):
            assert_same_answer(answer, complete(site.reference.url, prompt))
        assert_drained(site.p, d, seconds=8)
    assert site.p.metric("ascend_kv_expired_leases_total") == expired


@pytest.mark.parametrize("policy", POLICIES)
def test_p_is_frozen_behind_a_metaserver(site, policy):
    config = handoff_config("consumer", policy=policy)
    with Metaserver(site.p.url, "") as router:
        config["kv_connector_extra_config"]["metaservers"] = [router.url]
        with Engine("gqa", config, env={"ASCEND_KV_SECRET": "shared"}) as d:
            router.decode_url = d.url
            assert_handed_off(router.url, d, site.reference, fresh_prompt(100))
            site.p.signal(signal.SIGSTOP)
            try:
                stopped, (answer, when) = time.monotonic(), outcome(router.url, prompt := fresh_prompt(100))
            finally:
                recover(site, site.p, signal.SIGSTOP)
    assert when - stopped < ANSWERED_SECONDS
    if policy == "fail":
        assert answer == 500
    else:
        assert_same_answer(answer, complete(site.reference.url, prompt))


def test_a_prefill_and_a_queue_of_minutes_are_waited_for(site, threads):
    crawl(site)
    d, prompts, started = site.d["fail"], [fresh_prompt(2000) for _ in range(17)], time.monotonic()
    before = loaded_tokens(d)
    answers = list(threads.map(lambda prompt: complete(site.proxy["fail"].url, prompt, timeout=800), prompts))
    site.switch.write_text("")
    assert time.monotonic() - started > 120
    assert loaded_tokens(d) - before == 17 * 1999
    assert_same_answer(answers[-1], complete(site.reference.url, prompts[-1]))
