"""Weights that are replaced inside the real vllm-ascend, on the emulated NPU."""

import urllib.error

import pytest

from harness.serving.engines import Engine, assert_same_answer, complete, post, start_all
from harness.serving.evidence import eventually, fresh_prompt, handoff_config, loaded_tokens
from harness.serving.proxy import Proxy
from tests.support.ascend.engines import ASCEND

pytestmark = [pytest.mark.full, pytest.mark.both_vllms]
EXTENSION = "--worker-extension-cls", "tests.support.models.weight_edits.WeightEdits"


def test_hand_offs_stop_and_resume_with_an_update():
    p, d = start_all(
        *(
            Engine("gqa", handoff_config(role), *EXTENSION, platform=ASCEND, env={"VLLM_SERVER_DEV_MODE": 1})
            for role in ("producer", "consumer")
        )
    )
    with p, d, Proxy([p.url], [d.url]) as proxy:
        prompt = fresh_prompt(140, ASCEND.vocab_size)
        for number in (1, 2):
            assert_same_answer(complete(proxy.url, prompt), complete(d.url, prompt, cache_salt=f"alone-{number}"))
            eventually(lambda number=number: loaded_tokens(d) == 139 * number, 10)
            if number == 1:
                post(f"{p.url}/collective_rpc", {"method": "load_scaled_values"})
                with pytest.raises(urllib.error.HTTPError):
                    complete(proxy.url, fresh_prompt(20, ASCEND.vocab_size))
                post(f"{d.url}/collective_rpc", {"method": "load_scaled_values"})
