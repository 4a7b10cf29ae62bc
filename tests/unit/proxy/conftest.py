import pytest

from vllm_ascend_kv.proxy import health


@pytest.fixture
def frequent_probes(monkeypatch):
    monkeypatch.setattr(health, "PROBE_INTERVAL_SECONDS", 0.01)


@pytest.fixture(autouse=True)
def probes_are_never_overdue(monkeypatch):
    """Or a busy machine would change which engine is chosen."""
    monkeypatch.setattr(health, "OVERDUE_SECONDS", 100)
