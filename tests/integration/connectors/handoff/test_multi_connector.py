"""The hand-off as one child of vLLM's `MultiConnector`, and of vllm-ascend's."""

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from harness.rig.engine import RequestStatus, RigEngine, expected_output, run
from harness.rig.handoffs import assert_hands_off, both_at_once, prefill_first
from harness.serving.engines import random_prompt
from harness.serving.evidence import handoff_config

pytestmark = pytest.mark.both_vllms


@pytest.fixture(
    params=["first in vLLM's", "last in vLLM's", pytest.param("last in vllm-ascend's", marks=pytest.mark.emulated)]
)
def config(request):
    from tests.support.connectors.multi import BYSTANDER, multi_config

    def config(role, **options):
        children = [handoff_config(role, **options), BYSTANDER][:: 1 if "first" in request.param else -1]
        return multi_config(*children)

    return config


def test_kv_moves_and_failures_are_reported(config):
    with RigEngine(config("producer"), partition=(1, 3)) as p, RigEngine(config("consumer"), tp=2) as d:
        prompt = random_prompt(150)
        assert_hands_off(p, d, prompt[:40])
        assert_hands_off(p, d, prompt, local_hit=32)

        request = d.submit(prompt := random_prompt(70, 1), prefill_first(p, prompt))
        run(p, until=lambda: p.metric("held_blocks") == 5)
        run(p, d)
        assert list(request.output_token_ids) == expected_output(prompt)
        assert d.computed_tokens[request.request_id] == 3

        on_p, request = both_at_once(p, d, random_prompt(200, 2))
        p.step()
        run(d, until=lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        p.abort(on_p)
        run(p, d)
        assert request.status == RequestStatus.FINISHED_ERROR
        assert d.metric("failures_total", "offer_gone") >= 1
        assert (p.used_blocks, d.used_blocks) == (0, 0)


def test_metrics_reach_prometheus(config, monkeypatch):
    """They take the API server's way: serialised, rebuilt by class name, and observed."""
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    monkeypatch.setattr("vllm_ascend_kv.connectors.stats._families", {})
    registry = CollectorRegistry()
    kinds = {
        kind: lambda *arguments, kind=kind, **settings: kind(*arguments, **settings, registry=registry)
        for kind in (Counter, Gauge, Histogram)
    }
    with RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        multi = type(d.scheduler.connector)
        exporter = multi.build_prom_metrics(d.config, kinds, ["engine"], {0: ["0"]})

        def export(stats):
            received = MsgpackDecoder().decode(MsgpackEncoder().encode(stats))
            assert multi.build_kv_connector_stats(received) is not None
            exporter.observe(received, 0)

        d.on_stats = export
        assert_hands_off(p, d, random_prompt(40))
    assert registry.get_sample_value("ascend_kv_tokens_total", {"engine": "0", "path": "handoff"}) == 39


@pytest.mark.emulated
def test_vllm_ascend_puts_its_own_class_behind_the_name():
    from tests.support.connectors.multi import BYSTANDER, multi_config

    with RigEngine(multi_config(handoff_config("consumer"), BYSTANDER)) as d:
        assert type(d.scheduler.connector).__name__ == "AscendMultiConnector"
