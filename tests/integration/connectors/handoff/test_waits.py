"""Every wait ends, also when an engine hangs or a background job fails."""

import shutil
import time

import pytest

from harness.rig.engine import RequestStatus, RigEngine, expected_output, run
from harness.rig.handoffs import assert_hands_off, both_at_once, handoff_scheduler, prefill_first
from harness.serving.evidence import fresh_prompt as fresh
from harness.serving.evidence import handoff_config as config
from vllm_ascend_kv import metrics
from vllm_ascend_kv.connectors.handoff import prefill as handoff_prefill
from vllm_ascend_kv.memory.planner import Planner

pytestmark = pytest.mark.both_vllms


def raising(*_, **__):
    raise ZeroDivisionError("injected")


@pytest.mark.parametrize("steps", [0, 1], ids=["in its queue", "in its prefill"])
def test_a_hung_p_is_given_up(steps, log):
    with RigEngine(config("producer", stall_seconds=1)) as p, RigEngine(config("consumer", policy="recompute")) as d:
        _, request = both_at_once(p, d, prompt := fresh(200))
        for _ in range(steps):
            p.step()
        run(d)
        assert list(request.output_token_ids) == expected_output(prompt) and d.used_blocks == 0
        assert "has taken no step for 1 s" in log.text


def test_a_hung_d_lets_p_go():
    with RigEngine(config("producer")) as p, RigEngine(config("consumer", stall_seconds=1)) as d:
        both_at_once(p, d, fresh(40))
        run(p)
        assert p.used_blocks == 0 and p.metric("expired_leases_total") == 0


def test_a_prefill_may_take_longer_than_the_stall_limit():
    with RigEngine(config("producer", stall_seconds=2), max_batched_tokens=16) as p, RigEngine(config("consumer")) as d:
        p.after_layer = lambda name: time.sleep(0.05)
        assert_hands_off(p, d, fresh(240))


@pytest.mark.parametrize("role", ["producer", "consumer"])
def test_a_failed_wait_for_the_device_ends_the_engine(role, monkeypatch):
    with RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        layer_watcher = (p if role == "producer" else d).ranks[0].connector._worker._layer_watcher
        monkeypatch.setattr(layer_watcher, "_do", raising)
        both_at_once(p, d, fresh(40))
        with pytest.raises(RuntimeError, match="background work failed: ZeroDivisionError"):
            run(p, d)


def test_failed_deadlines_end_the_engine(monkeypatch):
    with RigEngine(config("producer")) as p:
        prefill_first(p, fresh(40))
        monkeypatch.setattr(handoff_scheduler(p)._prefill.book, "tick", raising)
        with pytest.raises(RuntimeError, match="background work failed: ZeroDivisionError"):
            run(p)


def test_an_error_in_one_load_ends_only_that_request(monkeypatch):
    with RigEngine(config("producer")) as p, RigEngine(config("consumer")) as d:
        with monkeypatch.context() as patch:
            patch.setattr(Planner, "plans", raising)
            _, request = both_at_once(p, d, fresh(40))
            run(p, d)
        assert request.status == RequestStatus.FINISHED_ERROR and d.metric("failures_total", "internal") == 1
        assert_hands_off(p, d, fresh(40))


def test_an_error_in_a_callback_ends_its_request(monkeypatch):
    with RigEngine(config("consumer")) as d:
        monkeypatch.setattr(handoff_scheduler(d)._context.callbacks, "_post", raising)
        request = d.submit(fresh(40), {"do_remote_prefill": True, "metaserver": "http://127.0.0.1/unused"})
        run(d, seconds=10)
        assert request.status == RequestStatus.FINISHED_ERROR and d.metric("failures_total", "internal") == 1


def test_a_trace_and_metrics_may_fail(tmp_path, monkeypatch, log):
    (folder := tmp_path / "gone").mkdir()
    traced = {"trace_file": str(folder / "trace")}
    with RigEngine(config("producer", **traced)) as p, RigEngine(config("consumer", **traced)) as d:
        shutil.rmtree(folder)
        monkeypatch.setattr(metrics.Recorder, "_record", raising)
        requests = [both_at_once(p, d, fresh(20))[1] for _ in range(3)]
        run(p, d)
        for request in requests:
            assert list(request.output_token_ids) == expected_output(request.prompt_token_ids)
            assert d.computed_tokens[request.request_id] == 3
        assert "The KV trace is incomplete" in log.text and "could not be recorded" in log.text


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("sampling", [None, {"prompt_logprobs": 0}], ids=str)
def test_a_d_that_lacks_the_media_refuses(policy, sampling, monkeypatch):
    digest = handoff_prefill.prompt_digest
    monkeypatch.setattr(handoff_prefill, "prompt_digest", lambda *arguments: digest(*arguments) + "+image")
    with RigEngine(config("producer")) as p, RigEngine(config("consumer", policy=policy)) as d:
        request = d.submit(prompt := fresh(40), prefill_first(p, prompt), sampling=sampling)
        plain = d.submit(fresh(40))
        run(p, d, seconds=10)
        assert request.status == RequestStatus.FINISHED_ERROR and not d.computed_tokens[request.request_id]
        assert list(plain.output_token_ids) == expected_output(plain.prompt_token_ids)
        assert (p.used_blocks, d.used_blocks) == (0, 0)
