"""Two real engines of each hand-off connector, behind each of the three kinds of router."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from harness.serving.engines import Engine, assert_same_answer, complete, start_all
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
from tests.support.routers.vllm_router import vllm_router
from vllm_ascend_kv.metrics import METRICS

B = 16
BYTES_PER_BLOCK = B * 4096
FLAGS = ("--max-num-batched-tokens", 64, "--enable-prompt-tokens-details")
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


@pytest.fixture(scope="module")
def reference():
    with Engine("gqa") as engine:
        yield engine


def old_config(role, port):
    """As written for vllm-ascend's pull connector, but for the module path."""
    sizes = {"dp_size": 1, "tp_size": 1}
    return {
        "kv_connector": "MooncakeConnectorV1",
        "kv_connector_module_path": "vllm_ascend_kv",
        "kv_role": f"kv_{role}",
        "kv_port": str(port),
        "engine_id": "0",
        "kv_connector_extra_config": {"prefill": sizes, "decode": sizes, "use_ascend_direct": "true"},
    }


@pytest.fixture(scope="module", params=["layerwise", pytest.param("pull", marks=pytest.mark.full)])
def pair(request, reference):
    if request.param == "layerwise":
        configs = [{"kv_connector": "AscendKVLayerwiseConnector", "kv_role": r} for r in ("kv_producer", "kv_consumer")]
    else:
        configs = [old_config("producer", 30000), old_config("consumer", 30100)]
    layout, env = ("paged" if request.param == "layerwise" else "split"), {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": 8}
    p, d = start_all(*(Engine("gqa", config, *FLAGS, layout=layout, env=env) for config in configs))
    with p, d, Proxy([p.url], [d.url]) as proxy:
        yield SimpleNamespace(p=p, d=d, url=proxy.url)


@pytest.mark.both_vllms
def test_every_length_and_cache_state(pair, reference):
    for length in (1, 2, B - 1, B, B + 1, 2 * B, 200):
        for on_p, on_d in [(0, 0), (length // 2, 0), (length, 0), (0, length // 2), (0, length), (length, length)]:
            prompt = fresh_prompt(length)
            for engine, cached in ((pair.p, on_p), (pair.d, on_d)):
                if cached:
                    complete(engine.url, [*prompt[:cached], 5], max_tokens=1)
            missing = length - 1 - min(on_d, length - 1) // B * B
            before = pair.d.metric("ascend_kv_bytes_total", path="handoff")
            assert_handed_off(pair.url, pair.d, reference, prompt, missing, max_tokens=4)
            assert pair.d.metric("ascend_kv_bytes_total", path="handoff") - before == -(-missing // B) * BYTES_PER_BLOCK
    assert_drained(pair.p, pair.d)
    assert pair.p.metric("ascend_kv_expired_leases_total") == 0


def test_behind_a_p_first_router_the_client_sees_ps_cache_hit(pair):
    complete(pair.p.url, (prompt := fresh_prompt(100))[:40], max_tokens=1)
    params = complete(pair.p.url, prompt, max_tokens=1, kv_transfer_params=PREFILL)["kv_transfer_params"]
    assert (
        complete(pair.d.url, prompt, kv_transfer_params=params)["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    )


def test_many_requests_at_once(pair, reference):
    prompts, before = [fresh_prompt(30 + 17 * index) for index in range(16)], loaded_tokens(pair.d)
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(lambda prompt: complete(pair.url, prompt), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same_answer(answer, complete(reference.url, prompt))
    assert loaded_tokens(pair.d) - before == sum(len(prompt) - 1 for prompt in prompts)
    assert_drained(pair.p, pair.d)


@pytest.mark.parametrize("start_router", [vllm_router, Metaserver], ids=["p-first", "d-first"])
def test_other_routers(pair, reference, start_router):
    with start_router(pair.p.url, pair.d.url) as router:
        for length in (1, B + 1, 200):
            assert_handed_off(router.url, pair.d, reference, fresh_prompt(length))
        for _ in range(2):
            assert_handed_off(router.url, pair.d, reference, fresh_prompt(50), headers={"X-Request-Id": "same"})
        assert_drained(pair.p, pair.d, seconds=6)  # Sooner than an offer expires.

        repeated = fresh_prompt(40)
        for prompt, fields in [
            (fresh_prompt(50), {"n": 3, "temperature": 1, "seed": 5}),
            ([fresh_prompt(40), fresh_prompt(40), fresh_prompt(70)], {}),
            ([repeated, repeated], {}),
        ]:
            before = loaded_tokens(pair.d)
            assert_same_answer(complete(router.url, prompt, **fields), complete(reference.url, prompt, **fields))
            assert loaded_tokens(pair.d) > before
    assert_drained(pair.p, pair.d)


def test_bad_parameters_harm_no_engine(pair, reference):
    prompt = fresh_prompt(20)
    expected = complete(reference.url, prompt)
    for fields in (
        {"kv_transfer_params": {"do_remote_prefill": True}},
        {"kv_transfer_params": {"do_remote_prefill": True, "ticket": {"address": [10**15]}}},
        {"kv_transfer_params": {"do_remote_decode": True, "invitation": "x" * 10**5}},
        {"vllm_xargs": {"kv_transfer_params": "text"}},
    ):
        for engine in (pair.p, pair.d):
            try:
                assert_same_answer(complete(engine.url, prompt, **fields), expected)
            except urllib.error.HTTPError as refusal:
                assert "vllm_xargs" in fields, refusal  # vLLM's API server fails on it before the engine does.
    assert_handed_off(pair.url, pair.d, reference, fresh_prompt(20))
    assert_drained(pair.p, pair.d)


def test_a_request_that_d_rejects_releases_p_at_once(pair):
    expired = pair.p.metric("ascend_kv_expired_leases_total")
    params = complete(pair.p.url, fresh_prompt(50), max_tokens=1, kv_transfer_params=PREFILL)
    with pytest.raises(urllib.error.HTTPError, match="400"):
        complete(pair.d.url, fresh_prompt(3000), kv_transfer_params=params["kv_transfer_params"])
    assert_drained(pair.p)
    assert pair.p.metric("ascend_kv_expired_leases_total") == expired


def test_operators_see_who_holds_what(pair):
    reply = complete(pair.p.url, prompt := fresh_prompt(50), max_tokens=1, kv_transfer_params=PREFILL)
    params = reply["kv_transfer_params"]
    command = [sys.executable, "-m", "vllm_ascend_kv.cli", "status", params["ticket"]["address"]]
    (status,) = json.loads(subprocess.check_output([*command, "--json"])).values()
    assert [(each["state"], len(each["blocks"])) for each in status["transfers"]] == [("held", 4)]
    assert pair.p.metric("ascend_kv_held_blocks") == 4
    assert "held" in subprocess.check_output(command, text=True)
    complete(pair.d.url, prompt, kv_transfer_params=params)
    assert_drained(pair.p)
    assert pair.p.metric("ascend_kv_live_peers", role="decode") == pair.d.metric("ascend_kv_live_peers") == 1
    assert pair.d.metric("ascend_kv_exposed_seconds_count") == pair.d.metric("ascend_kv_transfer_seconds_count") > 0
    eventually(lambda: "ascend_kv_bytes_total:handoff=" in pair.d.log())
    assert pair.d.log().count("ASCEND_KV_SECRET is not set") == 1


def test_the_dashboard_the_alerts_and_the_docs_name_exported_metrics(pair):
    complete(pair.url, fresh_prompt(20))  # The proxy's count of requests begins with its first.
    exported, root = set(), Path(__file__).parents[2]
    for url in (pair.d.url, pair.url):
        with urllib.request.urlopen(f"{url}/metrics") as response:
            exported |= set(re.findall(r"^ascend_kv_\w+", response.read().decode(), re.MULTILINE))
    for name, parse in (("grafana-dashboard.json", json.loads), ("alerts.yml", yaml.safe_load)):
        named = set(re.findall(r"ascend_kv_\w+", str(parse((root / "monitoring" / name).read_text()))))
        assert named and named - {"ascend_kv_pool_up"} <= exported  # These engines have no pool.
    docs = "".join(page.read_text() for page in (root / "docs").glob("*.md"))
    assert [name for name in METRICS if not re.search(f"`(ascend_kv_)?{name}\\b", docs)] == []


def test_the_fused_layout_moves_layer_by_layer_and_a_corrupted_block_fails_the_comparison(reference, tmp_path):
    trace, switch = tmp_path / "trace", tmp_path / "switch"

    def engine(role):
        config = handoff_config(role, "Tampered", trace_file=str(trace))
        config["kv_connector_module_path"] = "tests.support.connectors.tampered"
        return Engine("gqa", config, layout="fused", env={"TAMPER_SWITCH": switch})

    p, d = start_all(engine("producer"), engine("consumer"))
    with p, d, Proxy([p.url], [d.url]) as proxy:
        switch.write_text("wait for D before the last layer")
        assert_handed_off(proxy.url, d, reference, fresh_prompt(200))
        events = [(event["event"], event["layer"]) for event in map(json.loads, trace.read_text().splitlines())]
        assert max(events.index(("received", layer)) for layer in range(3)) < events.index(("computed", 3))

        switch.write_text("corrupt a block")
        with pytest.raises(AssertionError, match="differ"):
            assert_handed_off(proxy.url, d, reference, fresh_prompt(200))


def test_a_bad_option_stops_start_up():
    with pytest.raises(RuntimeError, match="unknown option 'verfy'; the nearest valid one is 'verify'"):
        Engine("gqa", handoff_config("producer", verfy=True)).wait()
