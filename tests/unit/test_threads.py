"""Background threads."""

import pytest

from vllm_ascend_kv.threads import DaemonExecutor


def test_a_call_before_closing_runs_and_a_later_one_fails_at_once():
    executor = DaemonExecutor("test")
    early = executor.submit(lambda: 1)
    executor.close()
    assert early.result(10) == 1
    with pytest.raises(RuntimeError, match="threads have ended"):
        executor.submit(lambda: 2).result(0)
