"""The store inside vllm-ascend."""

import pytest

from tests.support.ascend import assert_reuses, engine, host_store

pytestmark = pytest.mark.both_vllms


def test_the_host_tier():
    with engine("gqa", host_store(), "--no-enable-prefix-caching") as server:
        assert_reuses(server)
