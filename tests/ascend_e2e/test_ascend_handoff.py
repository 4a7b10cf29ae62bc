"""The hand-off inside vllm-ascend. `tests/support/ascend.py` says how to run and write these tests."""

import pytest

from tests.support.ascend import assert_hands_off, decoder, deployment, prefiller

pytestmark = pytest.mark.both_vllms


def test_layerwise():
    with deployment(prefiller("gqa"), decoder("gqa")) as deployed:
        assert_hands_off(*deployed)
