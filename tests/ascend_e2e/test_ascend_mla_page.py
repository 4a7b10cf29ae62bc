"""The newer MLA page, which vllm-ascend 0.35 gives only to its V2 connector, and so to ours under take-over."""

from contextlib import ExitStack

import pytest

from harness.serving.engines import complete, post, start_all
from harness.serving.evidence import loaded_tokens
from harness.serving.proxy import Proxy
from tests.support.ascend import guides
from tests.support.ascend.engines import BLOCK, assert_grows, engine, fresh, not_on_old

pytestmark = [pytest.mark.full, not_on_old("it has no such page")]
# Only bfloat16 gets the page. Its rounding can swap two likely tokens, so the next token's distribution is compared.
TOLERANCE = 0.5
FLAGS = (
    *("--dtype", "bfloat16", "--no-enable-prefix-caching", "--kv-cache-memory-bytes", 8 << 20),
    *("--max-logprobs", 512, "--worker-extension-cls", "tests.support.ascend.cache_probe.CacheProbe"),
)
ENV = {"ASCEND_KV_TAKE_OVER": "1", "VLLM_SERVER_DEV_MODE": "1"}


def ask(server, method):
    (result,) = post(f"{server.url}/collective_rpc", {"method": method})["results"]
    return result


def next_token(url, prompt):
    return complete(url, prompt, max_tokens=2, logprobs=512)["choices"][0]["logprobs"]["top_logprobs"][0]


def distance(ours, theirs):
    return max(abs(ours[token] - theirs[token]) for token in theirs)


def test_the_page_moves_to_itself_and_to_and_from_the_pair():
    v2 = guides.config("MooncakeConnectorV2", "both")
    configs = v2, v2, v2 | {"kv_connector_module_path": "vllm_ascend_kv"}
    with ExitStack() as stack:
        servers = start_all(*(engine("mla-wide", config, *FLAGS, env=ENV) for config in configs))
        page, other_page, pair = map(stack.enter_context, servers)
        assert [ask(server, "has_mla_pages") for server in servers] == ["True", "True", "False"]  # vLLM sends text.
        for p, d in ((page, other_page), (page, pair), (pair, page)):
            prompt, loaded, known = fresh(2 * BLOCK + 40), loaded_tokens(d), set(ask(p, "block_digests"))
            with Proxy([p.url], [d.url]) as proxy:
                answer = next_token(proxy.url, prompt)
            assert_grows(lambda d=d: loaded_tokens(d), loaded, len(prompt) - 1)
            computed = set(ask(p, "block_digests")) - known
            assert len(computed & set(ask(d, "block_digests"))) >= 2, "the full blocks did not arrive byte for byte"
            one_block_wrong = fresh(BLOCK) + prompt[BLOCK:]
            right, wrong = (distance(answer, next_token(d.url, each)) for each in (prompt, one_block_wrong))
            assert right < TOLERANCE < wrong
