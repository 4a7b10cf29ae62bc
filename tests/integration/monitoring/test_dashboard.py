"""Runs the dashboard's queries in Prometheus's engine, with its variables filled in as Grafana does."""

import json
import re
from string import Template

import pytest

from tests.support.promtool import MONITORING, input_series, run_promtool_tests

DASHBOARD = json.loads((MONITORING / "grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
VARIABLES = {each["name"]: each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"}
ALL = {name: variable["allValue"] for name, variable in VARIABLES.items()}


def series_of_one_engine_and_one_proxy():
    series = {'ascend_kv_engine_info{instance="d", connector="handoff", role="kv_consumer"}': "1+0x5"}
    for name in set(re.findall(r"(?:ascend_kv_|vllm:)\w+", " ".join(QUERIES))) - {"ascend_kv_engine_info"}:
        labels = 'instance="x"' if "_proxy_" in name else 'instance="d", model_name="m", source="local_compute"'
        for bucket in (', le="1"', ', le="+Inf"') if name.endswith("_bucket") else ("",):
            series[f"{name}{{{labels}{bucket}}}"] = "1+60x5"
    return input_series(series)


@pytest.mark.parametrize(
    ("chosen", "shows_engines", "shows_proxy"),
    [
        ({}, True, True),
        ({"model": "m", "instance": "(p|d)", "proxy": "x"}, True, True),
        ({"model": "other"}, False, True),
        ({"instance": "other"}, False, True),
        ({"proxy": "other"}, True, False),
    ],
)
def test_every_panel_shows_what_the_variables_select(chosen, shows_engines, shows_proxy):
    def check(query):
        filled = Template(query).substitute(ALL | chosen, __rate_interval="5m")
        is_shown = shows_proxy if "_proxy_" in query else shows_engines
        samples = [{"labels": "{}", "value": 1}] if is_shown else []
        return {"expr": f"group(({filled}) > 0)", "eval_time": "5m", "exp_samples": samples}

    checks = [check(query) for query in QUERIES]
    run_promtool_tests([{"input_series": series_of_one_engine_and_one_proxy(), "promql_expr_test": checks}])
