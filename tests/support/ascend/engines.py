"""`vllm serve` inside the real vllm-ascend, on the emulated NPU. Its release is that of this Python's vLLM.

    .venv/bin/pytest tests/ascend_e2e -k layerwise                          # vllm-ascend 0.35
    .venv/vllm-0.23/bin/python -m pytest tests/ascend_e2e -k layerwise      # vllm-ascend 0.23

A test starts its engines and holds their answers against a lone engine's:

    with deployment(prefiller("mla"), decoder("mla", additional={"enable_kv_nz": True})) as (url, p, d):
        assert_hands_off(url, p, d)
        assert_loaded_and_right(url, d, fresh(200))

For a test that needs vllm-ascend's classes in its own process, mark it `emulated`
and run `pytest --emulated`. An operator that the emulator lacks is an AttributeError in the engine's log.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial

import pytest

from harness.serving.engines import (
    COMMON_FLAGS,
    LOGPROB_TOLERANCE,
    Engine,
    Platform,
    assert_same_answer,
    complete,
    start_all,
)
from harness.serving.evidence import assert_drained, eventually, fresh_prompt, handoff_config, loaded_tokens
from harness.serving.models import SMALL_VOCAB_SIZE
from harness.serving.pool import store_config
from harness.serving.proxy import Proxy
from tests.emulator import environment as emulator
from tests.emulator.environment import RELEASE
from tests.support.models.variants import VARIANTS, variant_path

# The real vllm-ascend on the emulated NPU, with its own block size of 128.
ASCEND = Platform(
    "ascend",
    lambda: emulator.variables() | {"NPU_EMULATOR_LAG": "0.02"},
    (*COMMON_FLAGS, "--max-model-len", "1024", "--max-num-seqs", "8", "--max-num-batched-tokens", "256"),
    {"enable_cpu_binding": False},  # It needs npu-smi.
    SMALL_VOCAB_SIZE,  # The sampler's kernels run in Triton's interpreter, which would take long over a real one.
)
BLOCK = 128
IS_OLD = RELEASE == "0.23"
RECOMPUTE_SCHEDULER = {"recompute_scheduler_enable": True}
MOE_DP = ("--data-parallel-size", 2, "--enable-expert-parallel")
MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')
# For "gdn-wide". vLLM 0.23 needs a step that holds a whole block.
CACHED_STATES = ("--enable-prefix-caching", *(("--max-num-batched-tokens", 512) if IS_OLD else ()))
# vllm-ascend's MLA prefill rounds to bfloat16 and its decode does not, and D decodes the prompt's last token.
TOLERANCES = {"mla": 5e-2, "mla-mtp": 5e-2, "mla-w8a8": 1e-1}
# vllm-ascend quantises only 16-bit models, and vLLM 0.23 takes only those for sparse attention.
_FLOAT16 = ("mla-w8a8", *(["sfa"] if IS_OLD else []))


def not_on_old(reason):
    return pytest.mark.skipif(IS_OLD, reason=f"vllm-ascend 0.23: {reason}")


def engine(model, kv_config=None, *flags, graphs=None, additional=None, env=None):
    """`graphs` is a `cudagraph_mode`, such as "FULL_DECODE_ONLY" or "PIECEWISE". Without it the engine is eager."""
    additional, env = additional or {}, env or {}
    if model in _FLOAT16:
        flags = ("--dtype", "float16", *flags)
    variant = model
    if IS_OLD and f"{model}-as-released" in VARIANTS:
        variant, flags = f"{model}-as-released", ("--language-model-only", *flags)
    if graphs:
        compilation = {"cudagraph_mode": graphs, "cudagraph_capture_sizes": [1, 4, 64]}
        if "PIECEWISE" in graphs or IS_OLD:
            # These need Dynamo to trace the model. The passes that would then compile it need CANN.
            passes = ("enable_npugraph_ex", "fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add")
            additional = {"ascend_compilation_config": dict.fromkeys(passes, False), **additional}
            env = {"TORCHDYNAMO_DISABLE": "0", **env}
        else:
            compilation["mode"] = 0
        flags = ("--no-enforce-eager", "--compilation-config", json.dumps(compilation), *flags)
    served = variant_path(variant) if variant in VARIANTS else model
    server = Engine(served, kv_config, *flags, platform=ASCEND, additional=additional, env=env)
    server.model_name = model
    return server


def prefiller(model, *flags, **settings):
    return engine(model, handoff_config("producer"), *flags, **settings)


def decoder(model, *flags, **settings):
    return engine(model, handoff_config("consumer"), *flags, **settings)


def host_store(role="both", **options):
    """Its deadlines are long, so that a busy machine causes no miss."""
    return store_config(role, **{"host_size": "32MiB", "lookup_seconds": 20, "fetch_seconds": 20, **options})


@contextmanager
def serving(*engines):
    with ExitStack() as stack:
        yield [stack.enter_context(started) for started in start_all(*engines)]


@contextmanager
def deployment(p, d):
    """Two engines behind `ascend-kv proxy`. Yields its URL, and them."""
    with serving(p, d), Proxy([p.url], [d.url]) as proxy:
        yield proxy.url, p, d


@cache
def lone(model):
    """An engine without a connector or a prefix cache, which serves until the tests end."""
    return engine(model, None, "--no-enable-prefix-caching").wait()


def fresh(length):
    return fresh_prompt(length, ASCEND.vocab_size)


def ticket_for(p, prompt):
    return complete(p.url, prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]


def together(url, prompts, **fields):
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(partial(complete, url, **fields), prompts))


def assert_right(server, answers, prompts, **fields):
    """These answers of the engine `server` are those of a lone engine with its model."""
    tolerance = TOLERANCES.get(server.model_name, LOGPROB_TOLERANCE)
    for answer, expected in zip(answers, together(lone(server.model_name).url, prompts, **fields), strict=True):
        assert_same_answer(answer, expected, tolerance)


def prompt_tokens(server, source):
    """vLLM's own count. `source` is "local_compute", "local_cache_hit" or "external_kv_transfer"."""
    return server.metric("vllm:prompt_tokens_by_source_total", source=source)


def assert_grows(counter, before, by, patience=10):
    """A counter reaches the API server with a later step."""
    with suppress(AssertionError):
        eventually(lambda: counter() - before >= by, patience)
    assert (grown := counter() - before) == by, f"the counter grew by {grown:.0f}, not by {by}"


def assert_loaded_and_right(url, d, prompt, headers=None, patience=10):
    """`d` loads all of a fresh prompt but its last token, and answers as a lone engine does."""
    before = loaded_tokens(d)
    answer = complete(url, prompt, headers=headers)
    assert_grows(partial(loaded_tokens, d), before, len(prompt) - 1, patience)
    assert_right(d, [answer], [prompt])


def assert_hands_off(url, p, d, **fields):
    """Prompts around a block's and a step's size, one that extends another, and a batch, are loaded and answered."""
    longest = fresh(600)
    singly, batch = [*map(fresh, (5, BLOCK, BLOCK + 1)), longest[:300], longest], [*map(fresh, (40, 200, 257))]
    counters = (
        lambda: loaded_tokens(d) + prompt_tokens(d, "local_cache_hit"),
        lambda: prompt_tokens(d, "external_kv_transfer") + prompt_tokens(d, "local_cache_hit"),
    )
    before = [counter() for counter in counters]
    answers = [complete(url, prompt, **fields) for prompt in singly] + together(url, batch, **fields)
    assert_right(d, answers, singly + batch, **fields)
    for counter, start in zip(counters, before, strict=True):
        assert_grows(counter, start, sum(len(prompt) - 1 for prompt in singly + batch))
    assert_drained(p, d)


def assert_reuses(writer, reader=None, tier="host", lengths=(5, BLOCK, BLOCK + 1, 257, 600), while_saving=None):
    """What `writer` has computed, `reader` loads from that tier. `writer` alone must have no prefix cache.

    `while_saving` is a context that lasts until everything is saved.
    """
    reader, prompts = reader or writer, [*map(fresh, lengths)]
    saved = partial(writer.metric, "ascend_kv_saved_tokens_total", path=tier)
    with while_saving or nullcontext():
        before = saved()
        together(writer.url, prompts, max_tokens=1)
        assert_grows(saved, before, sum(length // BLOCK * BLOCK for length in lengths), patience=30)
    counters = (
        partial(reader.metric, "ascend_kv_tokens_total", path=tier),
        partial(prompt_tokens, reader, "external_kv_transfer"),
    )
    before = [counter() for counter in counters]
    answers = together(reader.url, prompts)
    for counter, start in zip(counters, before, strict=True):
        assert_grows(counter, start, sum(min(length // BLOCK * BLOCK, length - 1) for length in lengths))
    assert_right(reader, answers, prompts)
