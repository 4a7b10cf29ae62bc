import io
import math

import pytest
from rich.console import Console

from vllm_ascend_kv.demo import script


@pytest.mark.parametrize(
    ("tokens", "logprobs", "moved", "passes"),
    [
        (["a", "b"], [-1, -2.0001], 7, True),
        (["a", "b"], [-1, -2.0], 0, False),
        (["a", "c"], [-1, -2.0], 7, False),
        (["a", "b"], [-1, -2.01], 7, False),
        (["a", "b"], [-1, math.nan], 7, False),
    ],
)
def test_the_demo_fails_on_a_mismatch_or_if_no_kv_moved(tokens, logprobs, moved, passes, monkeypatch, tmp_path):
    loaded = []

    def ask(url, prompt, salt, answer, max_tokens=0):
        answer.tokens, answer.logprobs = (tokens, logprobs) if url == "proxy" else (["a", "b"], [-1, -2])
        loaded.append(moved if salt == "hand-off" else 100)
        return answer

    monkeypatch.setattr(script, "ask", ask)
    monkeypatch.setattr(script, "counter", lambda *_, **__: sum(loaded))
    monkeypatch.setattr(script, "wait_for", lambda *_, **__: None)
    (tmp_path / "trace").touch()
    steps = script.DemoSteps(Console(file=io.StringIO()), tmp_path / "trace", 1e-3, "prefill", "decode", "proxy")
    steps.compare(steps.hand_off())
    assert steps.passed is passes
