"""Each case changes a few series of a healthy fleet, and names every alert that fires after half an hour."""

import re

import pytest
import yaml

from tests.support.promtool import MONITORING, input_series, run_promtool_tests

ALERTS = MONITORING / "alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]

ONE, ZERO, ABSENT = "1+0x30", "0+0x30", "_x31"
DIES, LEAVES, BLINKS = "1+0x15 0+0x14", "1+0x15 stale", "1+0x24 0 0 1+0x3"
FLAPS = "1 0 0 0 " * 8


def per_second(rate):
    return f"0+{60 * rate}x30"


def on(instance, metric, **labels):
    name = metric if metric == "up" or ":" in metric else f"ascend_kv_{metric}"
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in {"instance": instance, **labels}.items()) + "}"


def engine_up(role, engine):
    return on("proxy", "proxy_engine_up", role=role, engine=engine)


def responses(status):
    return on("proxy", "proxy_requests_total", route="/v1/completions", status=status)


def prompt_tokens(instance, source):
    return on(instance, "vllm:prompt_tokens_by_source_total", source=source)


def failures(cause):
    return on("d", "failures_total", cause=cause)


P_INFO = on("p", "engine_info", connector="handoff", role="kv_producer")
PROXY_EXISTS = on("proxy", "proxy_open_transfers")
NOT_HANDED_OFF = on("proxy", "proxy_decode_computed_tokens_total")
POOL_UP = on("p", "pool_up")
DROPPED = on("p", "dropped_tokens_total", path="pool")
QUICK_HANDOFFS = on("d", "exposed_seconds_bucket", le="1.0")
HEALTHY = {
    **{on(instance, "up"): ONE for instance in ("p", "d", "proxy")},
    P_INFO: ONE,
    prompt_tokens("p", "local_compute"): per_second(1000),
    on("p", "expired_leases_total"): per_second(0.01),
    on("p", "saved_tokens_total", path="pool"): per_second(1000),
    DROPPED: per_second(50),
    POOL_UP: ONE,
    on("d", "engine_info", connector="handoff", role="kv_consumer"): ONE,
    prompt_tokens("d", "local_compute"): per_second(10),
    prompt_tokens("d", "external_kv_transfer"): per_second(990),
    failures("peer_silent"): per_second(0.01),
    on("d", "misses_total"): per_second(0.05),
    QUICK_HANDOFFS: per_second(9.95),
    on("d", "exposed_seconds_bucket", le="2.5"): per_second(10),
    on("d", "exposed_seconds_bucket", le="+Inf"): per_second(10),
    PROXY_EXISTS: ZERO,
    engine_up("prefill", "p"): ONE,
    engine_up("decode", "d"): ONE,
    engine_up("decode", "d2"): ONE,
    responses(200): per_second(10),
    responses(400): per_second(1),
    responses(429): per_second(0.1),
    responses(503): per_second(0.1),
    on("proxy", "proxy_prompt_tokens_total"): per_second(1000),
    NOT_HANDED_OFF: per_second(50),
}
P, D, PROXY = ({"instance": name} for name in ("p", "d", "proxy"))
D2_DOWN = {"EngineDown": {"role": "decode", "engine": "d2"}}
NO_PREFILL = {"NoEngine": {**PROXY, "role": "prefill"}}
WRONG_BYTES = {"WrongBytes": {**D, "cause": "checksum"}}
CASES = {
    "a healthy fleet": ({}, {}),
    "an idle fleet": ({series: ZERO for series in HEALTHY if re.search("_total|_bucket", series)}, {}),
    "a first bad checksum": ({failures("checksum"): "_x29 1 1"}, WRONG_BYTES),
    "another bad checksum": ({failures("checksum"): "1+0x25 2+0x4"}, WRONG_BYTES),
    "a bad checksum long ago": ({failures("checksum"): "_x5 1+0x25"}, {}),
    "loads fail": ({failures("peer_silent"): per_second(1)}, {"LoadsFailing": {**D, "cause": "peer_silent"}}),
    "P offers nothing": ({on("d", "misses_total"): per_second(1)}, {"DecodeIsPrefilling": D}),
    "D recomputes": ({prompt_tokens("d", "local_compute"): per_second(500)}, {"DecodeComputesPrompts": D}),
    "a trickle of tiny prompts": (
        {prompt_tokens("d", source): per_second(1) for source in ("local_compute", "external_kv_transfer")},
        {},
    ),
    "nobody collects": ({on("p", "expired_leases_total"): per_second(1)}, {"LeasesExpiring": P}),
    "a slow link": ({QUICK_HANDOFFS: per_second(9)}, {"HandoffSlow": D}),
    "an engine's host dies": ({on("p", "up"): DIES, P_INFO: LEAVES}, {"TargetDown": P}),
    "the proxy dies": (
        {on("proxy", "up"): DIES, **{series: LEAVES for series in HEALTHY if "_proxy_" in series}},
        {"TargetDown": PROXY},
    ),
    "somebody else's target dies": ({on("database", "up"): DIES}, {}),
    "the last P dies": (
        {engine_up("prefill", "p"): DIES},
        {**NO_PREFILL, "EngineDown": {"role": "prefill", "engine": "p"}},
    ),
    "the last P leaves the DNS name": ({engine_up("prefill", "p"): LEAVES}, NO_PREFILL),
    "one D of two dies": ({engine_up("decode", "d2"): DIES}, D2_DOWN),
    "one D keeps failing": ({engine_up("decode", "d2"): FLAPS}, D2_DOWN),
    "one D restarts": ({engine_up("decode", "d2"): BLINKS}, {}),
    "a dead D is removed": ({engine_up("decode", "d2"): "0+0x28 stale"}, {}),
    "5xx": ({responses(503): per_second(1)}, {"ServerErrors": PROXY}),
    "one burst of 5xx": ({responses(503): "0+0x25 500+0x4"}, {}),
    "overload": ({responses(429): per_second(1)}, {"TooManyRequests": PROXY}),
    "a D without a connector": ({NOT_HANDED_OFF: per_second(500)}, {"HandoffsMissing": PROXY}),
    "the pool dies": ({POOL_UP: DIES}, {"PoolDown": P}),
    "the pool keeps failing": ({POOL_UP: FLAPS}, {"PoolDown": P}),
    "the pool restarts": ({POOL_UP: BLINKS}, {}),
    "no pool": ({POOL_UP: ABSENT}, {}),
    "a full pool": ({DROPPED: per_second(500)}, {"StoreDropping": {**P, "path": "pool"}}),
    "a pool that was full long ago": ({DROPPED: "0+60000x10 600000+0x19"}, {}),
}


def expectation(rule, firing):
    alerts = []
    if labels := firing.get(rule["alert"].removeprefix("AscendKV")):
        summary = re.sub(r"{{ \$labels\.(\w+) }}", lambda match: labels[match[1]], rule["annotations"]["summary"])
        alerts.append({"exp_labels": labels | rule["labels"], "exp_annotations": {"summary": summary}})
    return {"eval_time": "30m", "alertname": rule["alert"], "exp_alerts": alerts}


def group(name, changes, firing):
    expectations = [expectation(rule, firing) for rule in RULES]
    return {"name": name, "input_series": input_series(HEALTHY | changes), "alert_rule_test": expectations}


def test_each_fault_fires_its_alerts_and_no_other():
    run_promtool_tests([group(name, *case) for name, case in CASES.items()], [ALERTS])


def test_a_wrong_expectation_fails():
    with pytest.raises(AssertionError, match="AscendKVPoolDown"):
        run_promtool_tests([group("unnoticed", {POOL_UP: DIES}, {})], [ALERTS])


def test_every_alert_has_a_case_and_is_in_the_docs():
    names = {rule["alert"].removeprefix("AscendKV") for rule in RULES}
    assert names == {name for _, firing in CASES.values() for name in firing}
    docs = (MONITORING.parent / "docs" / "monitoring.md").read_text()
    assert not [name for name in names if f"`{name}`" not in docs]
