"""Real models that take images, through the hand-off and the store."""

from contextlib import ExitStack

import pytest

from harness.serving.engines import Engine, assert_same_answer, start_all
from harness.serving.evidence import eventually, handoff_config, loaded_tokens
from harness.serving.pool import PoolServers
from harness.serving.proxy import Proxy
from tests.support.marks import FULL_ON_OLD_VLLM
from tests.support.models.media import chat, media_model_path, message, torchvision_env

pytestmark = pytest.mark.both_vllms
B = 16
# The image lies across two chunks of the prefill.
FLAGS = ("--limit-mm-per-prompt", '{"image":1,"video":0}', "--max-num-batched-tokens", 32, "--max-model-len", 256)
PREFILL_ONLY = {"kv_transfer_params": {"do_remote_decode": True}, "max_tokens": 1}


@pytest.fixture(
    scope="module",
    params=[pytest.param("qwen2.5-vl", marks=FULL_ON_OLD_VLLM), pytest.param("idefics3", marks=pytest.mark.full)],
)
def engines(request):
    """A lone engine, P and D. Both have a store beside the hand-off, and no prefix cache of vLLM's."""
    model, env = media_model_path(request.param), torchvision_env()
    with ExitStack() as stack:
        pool = stack.enter_context(PoolServers("32MB"))

        def engine(role):
            children = [handoff_config(role), pool.config()]
            config = handoff_config(role, "MultiConnector", connectors=children)
            return Engine(model, config, *FLAGS, "--no-enable-prefix-caching", env=env)

        started = start_all(Engine(model, None, *FLAGS, env=env), engine("producer"), engine("consumer"))
        yield [stack.enter_context(each) for each in started]


def differ(one, other):
    with pytest.raises(AssertionError, match="differ"):
        assert_same_answer(one, other)


def test_a_prompt_with_an_image_is_handed_off(engines):
    alone, p, d = engines
    with Proxy([p.url], [d.url]) as proxy:
        answers = []
        for image in (1, 2):
            before, prompt = loaded_tokens(d), message(1, image)
            answers.append(chat(proxy.url, prompt))
            assert_same_answer(answers[-1], chat(alone.url, prompt))
            eventually(lambda before=before: loaded_tokens(d) > before, 10)
            assert loaded_tokens(d) - before == answers[-1]["usage"]["prompt_tokens"] - 1
        differ(*answers)


def test_a_prompt_with_an_image_is_handed_off_when_p_goes_first(engines):
    alone, p, d = engines
    params, before = chat(p.url, message(4, 1), **PREFILL_ONLY)["kv_transfer_params"], loaded_tokens(d)
    assert_same_answer(answer := chat(d.url, message(4, 1), kv_transfer_params=params), chat(alone.url, message(4, 1)))
    eventually(lambda: loaded_tokens(d) - before == answer["usage"]["prompt_tokens"] - 1, 10)


def test_d_does_not_load_the_kv_of_another_image(engines):
    alone, p, d = engines
    params, before = chat(p.url, message(2, 1), **PREFILL_ONLY)["kv_transfer_params"], loaded_tokens(d)
    assert_same_answer(chat(d.url, message(2, 2), kv_transfer_params=params), chat(alone.url, message(2, 2)))
    assert loaded_tokens(d) == before


def test_the_pool_shares_a_prompt_as_far_as_its_images_agree(engines):
    alone, writer, reader = engines

    def pooled(engine, metric):
        return engine.metric(f"ascend_kv_{metric}", path="pool")

    saved = pooled(writer, "saved_tokens_total")
    whole_blocks = (chat(writer.url, message(3, 1))["usage"]["prompt_tokens"] - 1) // B * B
    # An idle vLLM 0.23 reports its writes only with its next request.
    poke = {"role": "user", "content": [{"type": "text", "text": "t9"}]}
    eventually(
        lambda: chat(writer.url, poke, max_tokens=1) and pooled(writer, "saved_tokens_total") - saved >= whole_blocks
    )
    before = pooled(reader, "tokens_total")
    # The first block ends before the image, and stays in the reader's host tier.
    for image, total in ((2, B), (1, whole_blocks)):
        assert_same_answer(chat(reader.url, message(3, image)), chat(alone.url, message(3, image)))
        eventually(lambda total=total: pooled(reader, "tokens_total") - before >= total, 10)
        assert pooled(reader, "tokens_total") - before in range(total, total + (B if image == 1 else 1))


@pytest.mark.parametrize("delta", [1 << 62, -(1 << 40), [1], "1", 1e300])
def test_no_position_delta_kills_a_worker(engines, delta):
    alone, _, d = engines
    prompt = {"role": "user", "content": [{"type": "text", "text": "t9 t10 t11"}]}
    assert_same_answer(chat(d.url, prompt, kv_transfer_params={"mrope_position_delta": delta}), chat(alone.url, prompt))
