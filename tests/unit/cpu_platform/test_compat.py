import pytest

from vllm_ascend_kv.cpu_platform import compat


@pytest.mark.parametrize(
    ("version", "kind", "message"),
    [
        ("0.31.1", RuntimeError, r"on vLLM 0\.31\.1 \(no silu_and_mul\)\. It supports vLLM 0\.23 and 0\.35"),
        ("0.35.0+cpu", AttributeError, "^no silu_and_mul$"),
    ],
)
def test_a_missing_kernel_is_put_down_only_to_an_unsupported_release(version, kind, message, monkeypatch):
    monkeypatch.setattr(compat.metadata, "version", lambda name: version)
    with pytest.raises(kind, match=message), compat.naming_supported_releases():
        raise AttributeError("no silu_and_mul")
