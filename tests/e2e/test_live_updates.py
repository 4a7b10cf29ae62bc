"""Real engines whose adapters and weights are replaced while they run."""

import itertools
import json
import shutil
import urllib.error
import urllib.request
from contextlib import ExitStack
from importlib.metadata import version

import pytest

from harness.serving.engines import Engine, assert_same_answer, complete, post, start_all
from harness.serving.evidence import fresh_prompt, handoff_config, loaded_tokens
from harness.serving.models import model_path
from harness.serving.proxy import Proxy
from tests.support.models.adapters import write_adapter

pytestmark = [pytest.mark.both_vllms, pytest.mark.full]
ENV = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
JSON = {"Content-Type": "application/json"}
_salts = itertools.count()


def pair(stack, *flags, on_p=(), d_model="gqa"):
    """P, D and their proxy. A failed hand-off is an error."""
    started = start_all(
        Engine("gqa", handoff_config("producer"), *flags, *on_p, "--served-model-name", "m", env=ENV),
        Engine(d_model, handoff_config("consumer"), *flags, "--served-model-name", "m", env=ENV),
    )
    p, d = map(stack.enter_context, started)
    return p, d, stack.enter_context(Proxy([p.url], [d.url]))


def alone(engine, prompt, **fields):
    """The engine's own answer, with nothing from any cache."""
    return complete(engine.url, prompt, cache_salt=f"alone-{next(_salts)}", **fields)


def assert_hands_off(proxy, d, prompt, **fields):
    before = loaded_tokens(d)
    assert_same_answer(complete(proxy.url, prompt, **fields), alone(d, prompt, **fields))
    assert loaded_tokens(d) - before == len(prompt) - 1


def assert_misses(proxy, d, prompt, **fields):
    before = loaded_tokens(d)
    assert_same_answer(complete(proxy.url, prompt, **fields), alone(d, prompt, **fields))
    assert loaded_tokens(d) == before


def load(engine, name, path, in_place=True):
    body = {"lora_name": name, "lora_path": path, "load_inplace": in_place}
    request = urllib.request.Request(f"{engine.url}/v1/load_lora_adapter", json.dumps(body).encode(), JSON)
    urllib.request.urlopen(request, timeout=60).close()


@pytest.fixture(scope="module")
def with_adapters():
    with ExitStack() as stack:
        yield pair(stack, "--enable-lora", "--max-lora-rank", 8)


def test_an_adapter_counts_by_content_after_a_reload_under_its_name(with_adapters, tmp_path):
    (p, d, proxy), prompt = with_adapters, fresh_prompt(50)
    for engine, folder in ((p, "p"), (d, "d")):
        load(engine, "tuned", write_adapter(tmp_path / folder, 1))
    assert_hands_off(proxy, d, prompt, model="tuned")
    first = alone(d, prompt, model="tuned")

    load(p, "tuned", write_adapter(tmp_path / "p", 2))
    assert_misses(proxy, d, fresh_prompt(50), model="tuned")

    # Both prefix caches hold this prompt's KV under the adapter's name and path.
    load(d, "tuned", write_adapter(tmp_path / "d", 2))
    assert_hands_off(proxy, d, prompt, model="tuned")
    with pytest.raises(AssertionError, match="differ"):
        assert_same_answer(alone(d, prompt, model="tuned"), first)


def test_an_adapter_counts_as_loaded_and_not_as_it_now_is_on_disk(with_adapters, tmp_path):
    p, d, proxy = with_adapters
    load(p, "rolling", write_adapter(tmp_path, 1))
    load(d, "rolling", write_adapter(tmp_path, 2))
    assert_misses(proxy, d, fresh_prompt(50), model="rolling")
    load(p, "rolling", str(tmp_path))
    assert_hands_off(proxy, d, fresh_prompt(50), model="rolling")


def test_an_adapter_whose_files_are_gone_is_known_until_it_is_replaced(with_adapters, tmp_path):
    p, d, proxy = with_adapters
    for engine in (p, d):
        load(engine, "passing", write_adapter(tmp_path, 1), in_place=False)
    assert_hands_off(proxy, d, fresh_prompt(50), model="passing")
    shutil.rmtree(tmp_path)
    assert_hands_off(proxy, d, fresh_prompt(50), model="passing")
    if not version("vllm").startswith("0.23"):  # After a load in place, it reads the files in every step.
        load(p, "passing", write_adapter(tmp_path, 2))
        shutil.rmtree(tmp_path)
        assert_misses(proxy, d, fresh_prompt(50), model="passing")


def reload(engine, seed):
    post(
        f"{engine.url}/collective_rpc",
        {"method": "reload_weights", "kwargs": {"weights_path": model_path("gqa", seed)}},
    )


def test_hand_offs_stop_and_resume_with_reloads_of_the_weights():
    with ExitStack() as stack:
        p, d, proxy = pair(stack, on_p=("--tensor-parallel-size", 2), d_model=model_path("gqa", 1))
        prompt = fresh_prompt(50)

        def assert_refused():
            with pytest.raises(urllib.error.HTTPError):
                complete(proxy.url, fresh_prompt(50))

        assert_refused()
        reload(p, 1)  # D was started with these.
        assert_hands_off(proxy, d, prompt)
        reload(d, 2)
        assert_refused()
        reload(p, 2)  # No cache is reset, and both still hold the prompt.
        assert_hands_off(proxy, d, prompt)
        post(f"{p.url}/reset_prefix_cache?reset_external=true", {})
        assert_hands_off(proxy, d, fresh_prompt(50))


def test_engines_of_different_tp_agree_on_weights_that_no_checkpoint_has():
    with ExitStack() as stack:
        extension = "--worker-extension-cls", "tests.support.models.weight_edits.WeightEdits"
        p, d, proxy = pair(stack, *extension, on_p=("--tensor-parallel-size", 2))
        post(f"{p.url}/collective_rpc", {"method": "load_scaled_values"})
        with pytest.raises(urllib.error.HTTPError):
            complete(proxy.url, fresh_prompt(50))
        post(f"{d.url}/collective_rpc", {"method": "load_scaled_values"})
        assert_hands_off(proxy, d, fresh_prompt(50))
        assert "known as live-" in d.log()
