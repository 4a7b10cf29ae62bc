import os

import pytest
import torch

from vllm_ascend_kv.memory.device import device_of
from vllm_ascend_kv.options.parsing import OptionError
from vllm_ascend_kv.transport.mooncake_engine import MooncakeEngine


@pytest.mark.parametrize("value", ["1", "0"])  # Mooncake takes any value for "on".
def test_mooncakes_ipv6_switch_is_refused_with_an_ipv4_address(monkeypatch, value):
    monkeypatch.setattr(os, "environ", {"MC_USE_IPV6": value})
    with pytest.raises(OptionError, match=r"MC_USE_IPV6 is set, but .* 127\.0\.0\.1"):
        MooncakeEngine("127.0.0.1", device_of(torch.device("cpu")))
