"""The benchmark's own checks and arithmetic."""

from types import SimpleNamespace

import pytest

from benchmarks.compare import link, paper, report
from benchmarks.compare.client import Answer, WrongAnswer, check_answer, must_load


def answer(*steps):
    return Answer(tokens=[max(step, key=step.get) for step in steps], logprobs=list(steps))


def test_a_near_tie_may_part_two_answers():
    expected = answer({"a": -1.0, "b": -1.05}, {"c": -1.0})
    assert check_answer("x", answer({"a": -1.04, "b": -1.02}, {"d": -2.0}), expected) == pytest.approx(0.04)


@pytest.mark.parametrize("second", [{"c": -2.0, "d": -3.0}, {"c": -3.0, "d": -1.0}, {"e": -1.0}])
def test_any_other_difference_is_a_wrong_answer(second):
    with pytest.raises(WrongAnswer, match="differ"):
        check_answer("x", answer({"a": -1.0}, second), answer({"a": -1.0}, {"c": -1.0, "d": -3.0}))


def test_a_silent_recompute_cannot_win():
    deployment = SimpleNamespace(name="x", tap=True, loaded_tokens=iter([500, 516]).__next__)
    with pytest.raises(WrongAnswer, match="loaded 16 tokens"), must_load(deployment, 127):
        pass


def test_no_link_is_limited_outside_the_benchmarks_namespace(monkeypatch):
    monkeypatch.setattr(link.subprocess, "run", lambda *_, **__: pytest.fail("tc was run"))
    with pytest.raises(RuntimeError, match="own network namespace"), link.limited(1e6):
        pass


def test_ratios_are_to_the_single_engine_in_the_same_repeat():
    def pair(repeat, scale):
        common = {"block_size": 16, "length": 1024, "repeat": repeat, "step": 100 * scale, "transfer": 500 * scale}
        yield common | {"name": "single", "ttft": 1000 * scale}
        yield common | {"name": "pull", "ttft": 1600 * scale, "prefill": 1050 * scale, "gap": 550 * scale}

    for sample in report.by_contender(report.with_ratios([*pair(0, 1), *pair(1, 3)]))["pull"]:
        figures = [sample[key] for key in ("of_single", "steps", "slowdown", "hidden")]
        assert figures == pytest.approx([1.6, 5.5, 5, 10])


@pytest.mark.parametrize(("prefill", "transfer", "layers"), [(8, 4, 4), (4, 8, 4), (8, 4, 1)])
def test_the_paper_model_matches_a_pipeline(prefill, transfer, layers):
    link_free = 0
    for layer in range(1, layers + 1):
        link_free = max(link_free, prefill * layer / layers) + transfer / layers
    assert paper.exposed(prefill, transfer, layers) == link_free - prefill
