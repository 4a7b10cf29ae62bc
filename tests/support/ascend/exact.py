"""Engines of models that vllm-ascend takes only in bfloat16, with products exact enough to compare their answers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial

import pytest
import torch

from harness.serving.engines import LOGPROB_TOLERANCE, assert_same_answer, complete, random_prompt, token_ids
from harness.serving.evidence import assert_drained, handoff_config, loaded_tokens
from harness.serving.pool import PoolServers
from tests.support.ascend import step_probe
from tests.support.ascend.conversations import converse
from tests.support.ascend.engines import ASCEND, assert_grows, engine, prompt_tokens, serving, together

ENV = {"NPU_EMULATOR_EXACT": 1, **step_probe.ENV}
SHORT = {"max_tokens": 4}
FORCED = 100
EVERY_BOUNDARY = ("--enable-prefix-caching", "--prefix-cache-retention-interval", "None")
PULL = "AscendKVPullConnector"


def scores(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def _prompt(length):
    return random_prompt(length, 1000 + length, ASCEND.vocab_size)


def errors_against(server, logits_of, lengths):
    """How far each of the server's log-probabilities is from a reference's, which maps token ids to their logits."""
    prompts, errors = [random_prompt(length, length, ASCEND.vocab_size) for length in lengths], []
    for prompt, answer in zip(prompts, together(server.url, prompts), strict=True):
        new = token_ids(answer)
        with torch.inference_mode():
            logits = logits_of(torch.tensor([prompt + new]))[0, len(prompt) - 1 : -1]
        errors += (logits.log_softmax(-1)[range(len(new)), new] - torch.tensor(scores(answer))).abs().tolist()
    return errors


@dataclass
class ExactModel:
    """A model, the flags of all its engines, and the prompt lengths that are awkward for its caches.

    D decodes a prompt's last token. Where attention rounds a decode otherwise than a prefill, `decodes_last` has the
    lone engine do so too: that token, and those of the answer, are then forced.
    """

    folder: Callable[[], str]
    flags: tuple
    singly: tuple
    batch: tuple
    decodes_last: bool = False

    def engine(self, kv_config, *flags, env=None, **settings):
        flags = "--dtype", "bfloat16", *self.flags, *step_probe.FLAGS, *flags
        return engine(self.folder(), kv_config, *flags, env=ENV | (env or {}), **settings)

    def prefiller(self, *flags, connector="AscendKVLayerwiseConnector", **settings):
        return self.engine(handoff_config("producer", connector), *flags, **settings)

    def decoder(self, *flags, connector="AscendKVLayerwiseConnector", **settings):
        return self.engine(handoff_config("consumer", connector), *flags, **settings)

    def alone(self, *flags, **settings):
        return self.engine(None, "--no-enable-prefix-caching", *flags, **settings)

    @cached_property
    def lone(self):
        """It serves until the tests end."""
        return self.alone().wait()

    def _answer(self, url, prompt, **fields):
        if self.decodes_last:
            prompt, fields = [*prompt[:-1], FORCED], fields | {"allowed_token_ids": [FORCED]}
        return complete(url, prompt, **SHORT, **fields)

    def _lone_answer(self, url, prompt):
        if not self.decodes_last:
            return self._answer(url, prompt)
        answer = complete(url, prompt[:-1], max_tokens=SHORT["max_tokens"] + 1, allowed_token_ids=[FORCED])
        logprobs = answer["choices"][0]["logprobs"]
        del logprobs["tokens"][0], logprobs["token_logprobs"][0]
        return answer

    def _answers(self, ask):
        with ThreadPoolExecutor() as threads:
            return [*map(ask, map(_prompt, self.singly)), *threads.map(ask, map(_prompt, self.batch))]

    @cached_property
    def _lone_answers(self):
        return self._answers(partial(self._lone_answer, self.lone.url))

    def assert_hands_off(self, url, p, d, reference=None):
        """Once for each deployment: the prompts are always the same, so that the lone engine computes them once."""
        expected = self._answers(partial(self._lone_answer, reference.url)) if reference else self._lone_answers
        for pair in zip(self._answers(partial(self._answer, url)), expected, strict=True):
            assert_same_answer(*pair)
        for counter in (partial(loaded_tokens, d), partial(prompt_tokens, d, "external_kv_transfer")):
            assert_grows(counter, 0, sum(length - 1 for length in self.singly + self.batch))
        assert_drained(p, d)

    def assert_every_tensor_matters(self, url, d, length):
        """The negative control: without any one of the tensors that D has loaded, the answer is wrong."""

        def is_missed(tensor, seed):
            step_probe.ask(d, "erase_for_next_request", *tensor)
            answer = self._answer(url, random_prompt(length, seed, ASCEND.vocab_size), cache_salt=str(tensor))
            return scores(answer) != pytest.approx(expected_scores(seed), abs=LOGPROB_TOLERANCE)

        @cache
        def expected_scores(seed):
            return scores(self._lone_answer(self.lone.url, random_prompt(length, seed, ASCEND.vocab_size)))

        # An indexer's state shapes one key, which matters only where it changes the choice of rows.
        for tensor in step_probe.ask(d, "cache_tensors"):
            assert any(is_missed(tensor, seed) for seed in range(4)), tensor

    def assert_converses(self, first, second, turns=3):
        """Two engines with these flags answer one conversation in turn, and share it through a pool.

        Under `decodes_last` the lone engine reuses the KV of its own answers, which a prefill would round otherwise.
        """
        with PoolServers("1GB") as pool:
            config = pool.config(save_decode_cache=True, host_size="128MiB")
            starting = (self.engine(config, "--enable-prefix-caching", *flags) for flags in (first, second))
            lone = self.engine(None, *EVERY_BOUNDARY) if self.decodes_last else nullcontext(self.lone)
            with serving(*starting) as engines, lone as reference:
                converse(engines, reference, turns)
