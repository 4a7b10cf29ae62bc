"""KV is shared only between requests whose adapters, weights and media agree, also when those change live."""

import json
import threading
from types import SimpleNamespace

import pytest
import torch
from vllm.lora.request import LoRARequest

from harness.rig.engine import RequestStatus, RigEngine, expected_output, run
from harness.rig.handoffs import PREFILL, both_at_once, prefill_first
from harness.rig.stores import serve, settle, store_engine
from harness.serving.evidence import fresh_prompt, handoff_config
from harness.serving.pool import PoolServers, store_config
from tests.support.models.adapters import SETTINGS, adapter_tensors, write_adapter
from vllm_ascend_kv.connectors.identity import scheduler as identity_scheduler
from vllm_ascend_kv.connectors.identity import worker as identity_worker
from vllm_ascend_kv.identity.prompts import prompt_digest

pytestmark = pytest.mark.both_vllms
B = 16


class Updatable(RigEngine):
    """Its workers have parameters to watch, and the fake model's KV follows them."""

    def __init__(self, config, expects_updates=True, **settings):
        def configure(vllm_config):
            vllm_config.parallel_config.worker_extension_cls = "trainer.Extension" if expects_updates else ""
            self.model_runner = SimpleNamespace(model_config=vllm_config.model_config)

        self._model = torch.nn.Sequential(torch.nn.Linear(64, 64))
        self.update(0)
        super().__init__(config, configure=configure, **settings)

    def get_model(self):
        return self._model

    def update(self, seed):
        for parameter in self._model.parameters():
            parameter.data.copy_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)))
        self._model_seed = seed

    def reload(self, seed):
        """vLLM's reload registers the parameters anew."""
        self.update(seed)
        self._model[0].register_parameter("weight", self._model[0].weight)


@pytest.fixture(autouse=True)
def updates_take_no_time(monkeypatch):
    monkeypatch.setattr(identity_worker, "UPDATE_SECONDS", 0)


@pytest.fixture(scope="module")
def pool():
    with PoolServers("32MB") as servers:
        yield servers


def hand_off(p, d, prompt, on_p=None, on_d=None, between=lambda: None):
    """Returns the tokens that D loaded, or None after an error. The fake model raises if it meets foreign KV."""
    before, params = d.metric("tokens_total", "handoff"), prefill_first(p, prompt, lora_request=on_p)
    between()
    request = d.submit(prompt, params, lora_request=on_d)
    run(p, d, until=request.is_finished)
    if request.status == RequestStatus.FINISHED_ERROR:
        return None
    assert list(request.output_token_ids) == expected_output(prompt, salt=on_d.lora_name if on_d else "")
    return d.metric("tokens_total", "handoff") - before


def digest(engine, **fields):
    request = engine.submit([5] * 40, **fields)
    engine.abort(request)
    return prompt_digest(request)


def test_an_adapter_counts_by_its_tensors_and_scale_alone(tmp_path):
    edited = adapter_tensors(1)
    next(iter(edited.values()))[1, 7] += 1  # No sample of a checkpoint's identity would touch it.
    reformatted = dict(reversed(SETTINGS.items())) | {"lora_alpha": 16.0, "use_rslora": False, "peft_version": "9"}
    variants = {
        "first": {},
        "reformatted": {"config": json.dumps(reformatted, indent=4)},
        "edited": {"tensors": edited},
        "scaled": {"config": json.dumps(SETTINGS | {"lora_alpha": 8})},
        "stabilised": {"config": json.dumps(SETTINGS | {"use_rslora": True})},
    }
    with RigEngine(handoff_config("producer")) as engine:
        first, same, *others = (
            digest(engine, lora_request=LoRARequest(name, number, write_adapter(tmp_path / name, 1, **variant)))
            for number, (name, variant) in enumerate(variants.items(), 1)
        )
        assert first == same
        assert len({first, *others, digest(engine)}) == 5


def test_a_hub_id_counts_as_the_files_in_the_download_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    refs = tmp_path / "models--someone--adapter" / "refs"
    refs.mkdir(parents=True)
    with RigEngine(handoff_config("producer")) as engine:
        for seed in (1, 2):
            (refs / "main").write_text(str(seed) * 40)
            folder = write_adapter(refs.parent / "snapshots" / (str(seed) * 40), seed)
            by_id, by_path = LoRARequest("a", 1, "someone/adapter"), LoRARequest("b", 2, folder)
            assert digest(engine, lora_request=by_id) == digest(engine, lora_request=by_path)


@pytest.mark.parametrize("config", ["[]", "{", "[" * 100_000])
def test_a_damaged_adapter_is_left_to_vllm(tmp_path, config):
    with store_engine(store_config()) as engine:
        lora = LoRARequest("a", 1, write_adapter(tmp_path, 1, config=config))
        assert serve(engine, fresh_prompt(B + 1), lora_request=lora) == (0, 0)


def test_after_a_reload_no_cache_serves_the_old_adapters_kv(tmp_path):
    with RigEngine(store_config()) as engine:
        prompt, computed = fresh_prompt(2 * B + 1), []
        for seed in (1, 1, 2, 2):
            request = engine.submit(
                prompt, max_tokens=1, lora_request=LoRARequest("a", 1, write_adapter(tmp_path, seed))
            )
            settle(engine)
            computed.append(engine.computed_tokens[request.request_id])
        assert computed == [2 * B + 1, 1, 2 * B + 1, 1]


def test_other_requests_run_while_a_large_adapter_is_read(tmp_path, monkeypatch):
    may_read, read = threading.Event(), identity_scheduler.read_adapter
    monkeypatch.setattr(identity_scheduler, "BACKGROUND_READ_BYTES", 0)
    monkeypatch.setattr(identity_scheduler, "read_adapter", lambda files: may_read.wait(60) and read(files))
    with RigEngine(handoff_config("producer")) as p:
        slow = p.submit(fresh_prompt(20), PREFILL, 1, lora_request=LoRARequest("a", 1, write_adapter(tmp_path, 1)))
        run(p, until=p.submit(fresh_prompt(20)).is_finished)
        assert not slow.num_computed_tokens
        may_read.set()
        run(p, until=slow.is_finished)
        assert p.returned_params[slow.request_id]["ticket"]["digest"] == prompt_digest(slow)


def test_the_pool_knows_an_adapter_under_another_name(pool, tmp_path):
    prompt = fresh_prompt(2 * B + 1)
    with store_engine(pool.config()) as writer, store_engine(pool.config()) as reader:
        serve(writer, prompt, lora_request=LoRARequest("a", 1, write_adapter(tmp_path / "a", 1)))
        renamed = LoRARequest("b", 1, write_adapter(tmp_path / "b", 1, config=json.dumps(SETTINGS, indent=1)))
        request = reader.submit(prompt, lora_request=renamed)
        request_advance = reader._advance  # The fake model knows an adapter by its name.
        reader._advance = lambda step: (
            setattr(request, "lora_request", LoRARequest("a", 1, "a")) or request_advance(step)
        )
        settle(reader)
        assert reader.metric("tokens_total", "pool") == 2 * B


@pytest.mark.parametrize("settings", [{}, {"tp": 2, "async_scheduling": True}])
def test_hand_offs_fail_while_the_weights_differ_and_then_resume(settings):
    with Updatable(handoff_config("producer"), **settings) as p, Updatable(handoff_config("consumer")) as d:
        assert hand_off(p, d, prompt := fresh_prompt(40)) == 39
        for seed, first, second in ((1, p, d), (2, d, p), (0, p, d)):
            first.update(seed)
            assert hand_off(p, d, fresh_prompt(40)) is None
            second.update(seed)
            assert hand_off(p, d, prompt) == 39  # Neither prefix cache may supply its blocks.


def test_an_offer_does_not_outlive_its_weights():
    with Updatable(handoff_config("producer")) as p, Updatable(handoff_config("consumer")) as d:

        def update_both():
            p.update(1)
            d.update(1)
            run(p, until=p.submit(fresh_prompt(3)).is_finished)

        assert hand_off(p, d, fresh_prompt(40), between=update_both) is None


@pytest.mark.parametrize("updated", ["p", "d"])
def test_an_unexpected_reload_is_seen_in_the_step_after_it(updated):
    with Updatable(handoff_config("producer"), False) as p, Updatable(handoff_config("consumer"), False) as d:
        assert hand_off(p, d, fresh_prompt(40)) == 39
        if updated == "p":
            p.reload(1)
            requests = both_at_once(p, d, fresh_prompt(40))
            run(p, d)
            assert requests[1].status == RequestStatus.FINISHED_ERROR
        else:
            assert hand_off(p, d, fresh_prompt(40), between=lambda: d.reload(1)) is None
        assert hand_off(p, d, fresh_prompt(40)) is None


def test_a_reset_with_unchanged_weights_stops_nothing():
    with Updatable(handoff_config("producer"), False) as p, Updatable(handoff_config("consumer"), False) as d:
        for engine in (p, d):
            assert engine.scheduler.reset_prefix_cache(reset_connector=True)
            assert hand_off(p, d, fresh_prompt(40)) == 39
            run(p, d)


@pytest.mark.parametrize("expects_updates", [True, False])
def test_engines_share_the_pool_whenever_their_weights_agree(pool, expects_updates):
    def update(engine, seed):
        engine.update(seed)
        assert expects_updates or engine.scheduler.reset_prefix_cache(reset_connector=True)

    settings = {"expects_updates": expects_updates, "prefix_caching": False}
    with Updatable(pool.config(), **settings) as one, Updatable(pool.config(), **settings) as other:
        serve(one, prompt := fresh_prompt(2 * B + 1))
        update(one, 1)
        assert serve(one, prompt) == (0, 0)
        serve(one, later := fresh_prompt(2 * B + 1))
        assert serve(other, later) == (0, 0)
        update(other, 1)
        assert serve(other, prompt) == serve(other, later) == (0, 2 * B)


def test_the_step_that_follows_an_unexpected_reload_writes_nothing_to_the_pool(pool):
    with Updatable(pool.config(), False, prefix_caching=False) as one, store_engine(pool.config()) as other:
        one.reload(1)
        serve(one, prompt := fresh_prompt(2 * B + 1), max_tokens=1)
        assert serve(other, prompt) == (0, 0)


def test_the_host_tier_does_not_outlive_an_unexpected_reload():
    with Updatable(store_config(), False, prefix_caching=False) as engine:
        serve(engine, prompt := fresh_prompt(2 * B + 1))
        assert serve(engine, prompt) == (2 * B, 0)
        engine.reload(1)
        assert serve(engine, prompt) == (0, 0)


def image(identifier, pixels=None):
    data = SimpleNamespace(get_data=lambda: {"pixel_values": torch.tensor(pixels)})
    return SimpleNamespace(identifier=identifier, mm_position=SimpleNamespace(offset=4, length=6), data=data)


def media_digest(item, prefix_caching=True, checkpoint=None, **settings):
    with RigEngine(handoff_config("producer"), prefix_caching=prefix_caching) as engine:
        config = engine.config
        config.model_config.model = str(checkpoint or config.model_config.model)
        config.model_config.multimodal_config = SimpleNamespace(**{"mm_processor_cache_gb": 0, **settings})
        request = engine.submit([5] * 40)
        del request.ascend_kv_scope  # The fake model has no encoder, so only the identity sees the image.
        request.mm_features = [item]
        assert identity_scheduler.IdentityTracker(config).try_identify(request)
        return prompt_digest(request).split("+")


def test_settings_of_the_encoder_count_for_the_media_only():
    plain, limited, pruned = (
        media_digest(image("cat"), **settings)
        for settings in ({}, {"limit_per_prompt": {"image": 1}}, {"video_pruning_rate": 0.5})
    )
    assert plain == limited
    assert (pruned[0] == plain[0], pruned[1] == plain[1]) == (True, False)


def test_the_checkpoints_image_processor_counts_for_the_media_only(tmp_path):
    def digest_with(text):
        (tmp_path / "preprocessor_config.json").write_text(text)
        return media_digest(image("cat"), checkpoint=tmp_path)

    first, reformatted = digest_with('{"image_mean": 0.5, "size": 8}'), digest_with('{"size":8,\n"image_mean":0.5}')
    other = digest_with('{"image_mean": 0.4, "size": 8}')
    assert first == reformatted
    assert (other[0] == first[0], other[1] == first[1]) == (True, False)


def test_media_that_vllm_only_numbers_count_by_their_content():
    first, same, other = (media_digest(image(name, [pixel]), False) for name, pixel in (("1", 1), ("2", 1), ("1", 2)))
    assert first == same != other


@pytest.mark.parametrize(
    ("delta", "is_kept"),
    [(-4, True), (-4.0, True), (7, True), (1 << 40, False), (-11, False), ([1], False), (float("nan"), False)],
)
def test_only_a_usable_position_delta_reaches_the_model_runner(delta, is_kept):
    with RigEngine(handoff_config("consumer")) as d:
        request = d.submit(fresh_prompt(10), {"mrope_position_delta": delta})
        assert bool(request.sampling_params.extra_args["kv_transfer_params"]) == is_kept


def test_kv_at_shifted_positions_serves_no_other_request():
    with RigEngine(store_config()) as engine:
        engine.submit(prompt := fresh_prompt(2 * B + 1), {"mrope_position_delta": -4})
        settle(engine)
        request = engine.submit(prompt, max_tokens=1)
        settle(engine)
        assert engine.computed_tokens[request.request_id] == len(prompt)
