"""GLM5-next inside vllm-ascend: KDA's state, sparse MLA, an indexer's pooled keys and the ring of its open pool."""

from functools import partial
from statistics import median
from urllib.error import HTTPError

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from harness.serving.engines import complete
from harness.serving.evidence import assert_drained
from tests.ascend_e2e.test_ascend_context_parallel import PCP2
from tests.ascend_e2e.test_ascend_states import TP2, drafts
from tests.support.ascend.as_documented import documented
from tests.support.ascend.engines import RECOMPUTE_SCHEDULER, deployment, fresh, not_on_old
from tests.support.ascend.exact import PULL, ExactModel, errors_against
from tests.support.models.mixed_caches import glm5_next

pytestmark = [pytest.mark.full, not_on_old("it has no GLM5-next")]

# The last token opens, continues or completes a pool of 4. A step has 256 tokens, and so has a block under TP 1.
GLM = ExactModel(glm5_next, (), singly=(2, 4, 129, 256, 257, 258), batch=(43, 200, 531))
INT8 = ("--kv-cache-dtype", "int8")
INT8_INDEXER = (*INT8, "--attention-config.indexer_kv_dtype", "int8")
RECOVERSSM = ("--use-replayssm", "--mamba-ssm-cache-dtype", "bfloat16")


def test_the_emulated_model_answers_as_transformers_does():
    """In float32 the indexer sometimes picks another pool, so only most tokens agree."""
    reference = AutoModel.from_pretrained(GLM.folder(), dtype=torch.float32)
    head = load_file(f"{GLM.folder()}/model.safetensors")["lm_head.weight"].float()
    errors = errors_against(GLM.lone, lambda tokens: reference(tokens).last_hidden_state @ head.T, (30, 126, 300))
    assert median(errors) < 0.03


def test_a_handoff_brings_every_tensor_that_the_answer_needs():
    with deployment(GLM.prefiller(), GLM.decoder()) as (url, p, d):
        GLM.assert_hands_off(url, p, d)
        GLM.assert_every_tensor_matters(url, d, length=56)


def test_a_pull_after_steps_that_end_within_pools():
    p = GLM.prefiller("--max-num-batched-tokens", 101, "--no-enable-prefix-caching", connector=PULL)
    with deployment(p, GLM.decoder(connector=PULL)) as deployed:
        GLM.assert_hands_off(*deployed)


@pytest.mark.parametrize(
    ("on_p", "on_d"),
    [
        pytest.param(TP2, (), id="tp-2-to-1"),
        pytest.param((), TP2, id="tp-1-to-2"),
        pytest.param(drafts(2), drafts(2), id="drafts-2-to-2"),
    ],
)
def test_unlike_engines(on_p, on_d):
    with deployment(GLM.prefiller(*on_p), GLM.decoder(*on_d)) as deployed:
        GLM.assert_hands_off(*deployed)


def test_into_full_graphs_under_the_recompute_scheduler():
    d = GLM.decoder(graphs="FULL_DECODE_ONLY", additional=RECOMPUTE_SCHEDULER)
    with deployment(GLM.prefiller(), d) as deployed:
        GLM.assert_hands_off(*deployed)


@pytest.mark.parametrize(
    ("flags", "on_d", "singly", "batch"),
    [
        pytest.param((*INT8_INDEXER, *drafts(3)), TP2, (2, 4, 257, 386), (43, 531), id="int8-indexer-pcp-to-tp"),
        # A state in bfloat16 is rounded after each step, so these prompts take only one.
        pytest.param((*INT8, *RECOVERSSM, *drafts(3)), (), (4, 43, 257), (), id="recoverssm-pcp-to-one"),
    ],
)
def test_the_guides_deployments(flags, on_d, singly, batch):
    """Those for A2 and A3. A step that verifies drafts rounds otherwise than a prefill."""
    # With fewer heads, a rank's state makes a block too small for vllm-ascend to lay the ring over the indexer's page.
    model = ExactModel(partial(glm5_next, linear_num_heads=4), flags, singly, batch, decodes_last=True)
    p = documented(model, "producer", *PCP2["flags"], "--prefix-cache-retention-interval", "None")
    d = documented(model, "consumer", *on_d, graphs="FULL_DECODE_ONLY", additional=RECOMPUTE_SCHEDULER)
    with deployment(p, d) as deployed, model.alone() as lone:
        model.assert_hands_off(*deployed, reference=lone)


def test_unequal_numbers_of_drafts_are_refused():
    """The ring has a row for each draft token, and a token's row is its position modulo their number."""
    with deployment(GLM.prefiller(*drafts(1)), GLM.decoder(*drafts(3))) as (url, p, d):
        with pytest.raises(HTTPError):
            complete(url, fresh(43))
        assert "num_speculative_tokens" in d.log().partition("cause=incompatible")[2]
        assert_drained(p, d)


@pytest.mark.parametrize(("first", "second"), [(TP2, ()), (drafts(2), drafts(2))], ids=["tp-2-and-1", "drafts"])
def test_a_conversation_moves_between_engines(first, second):
    GLM.assert_converses(first, second)
