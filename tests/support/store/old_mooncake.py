"""Tells tests whether they run on Mooncake 0.3.11, which `make` puts first on the path for one run."""

import pytest

from vllm_ascend_kv.transport.hixl import Releases

IS_OLD_MOONCAKE = () < Releases.installed().mooncake < (0, 3, 12)


def not_on_old_mooncake(reason):
    return pytest.mark.skipif(IS_OLD_MOONCAKE, reason=f"Mooncake 0.3.11 {reason}")
