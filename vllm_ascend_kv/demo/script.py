"""The demo's steps. Two engines suffice for all of them, because a new cache salt hides what an engine has cached."""

import json
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console, RenderableType
from rich.markup import escape
from rich.spinner import Spinner

from vllm_ascend_kv.demo import display
from vllm_ascend_kv.demo.evidence import Completion, ask, counter, layer_times, wait_for
from vllm_ascend_kv.demo.story import QUESTION, STORY
from vllm_ascend_kv.launch.deployment import Deployment, available_npus, shared_secret
from vllm_ascend_kv.launch.supervisor import LaunchError, Service, Supervisor

PROMPT = f"{STORY}\n\n{QUESTION}"
POOL_SIZE = "1GiB"  # An A3's fabric memory comes in whole GiB.
STORE_OPTIONS = {"host_size": "512MiB", "lookup_seconds": 10, "fetch_seconds": 30}  # Patient, for a busy laptop.
BLOCK_SIZE = 128
ENGINE_FLAGS = ("--enforce-eager", "--max-model-len=2048", "--max-num-batched-tokens=2048", "--max-num-seqs=4")
TOLERANCES = {"float32": 1e-3, "float16": 5e-2}  # Of a log-probability. Ascend's attention has no float32.


def run(console: Console, model: str) -> bool:
    """Returns whether every check passed."""
    console.print(f"\n[bold]vllm-ascend-kv[/] with {escape(model)}\n")
    stages: dict[str, str] = {}

    def note_stage(service: Service, line: str) -> None:
        if stage := display.stage_named_in(line):
            stages[service.name] = stage

    with tempfile.NamedTemporaryFile(prefix="ascend-kv-") as trace, Supervisor(note_stage, shared_secret()) as runner:
        with console.status("Fetching the model and looking for NPUs"):
            npus = available_npus()
            folder = _fetched(model)
        dtype = "float16" if npus else "float32"
        kv_config = {"kv_connector_extra_config": {"trace_file": trace.name}}
        flags = [*ENGINE_FLAGS, f"--dtype={dtype}", f"--block-size={BLOCK_SIZE}"]
        flags += ["--kv-transfer-config", json.dumps(kv_config)]
        deployment = Deployment(
            folder, [flags], [flags], runner.reserve_port(), pool_size=POOL_SIZE, npus=npus, store_options=STORE_OPTIONS
        )
        services = {service.name: service for service in deployment.services(runner.reserve_port)}

        device = "NPUs" if npus else "the CPU"
        console.print(f"[bold]1. Start a prefill engine (P) and a decode engine (D) on {device}, a pool and the proxy")
        for service in services.values():
            runner.start(replace(service, stop_seconds=0) if not npus else service)
        spinner = Spinner("dots")
        with display.live(console, lambda: display.start_up(runner.children, stages, spinner)):
            runner.wait_until_ready()

        prefill_url, decode_url, proxy_url = (services[name].url for name in ("prefill-0", "decode-0", "proxy"))
        steps = DemoSteps(console, Path(trace.name), TOLERANCES[dtype], prefill_url, decode_url, proxy_url)
        try:
            handed_off = steps.hand_off()
            alone = steps.compare(handed_off)
            steps.reuse(alone)
        except (LaunchError, OSError) as error:
            runner.raise_if_any_exited()
            raise LaunchError(str(error)) from None
    console.print("\n[bold green]All checks passed." if steps.passed else "\n[bold red]A check failed.")
    return steps.passed


@dataclass
class DemoSteps:
    """The steps after start-up. Each prints what it finds, and clears `passed` if a check fails."""

    console: Console
    trace: Path
    tolerance: float
    prefill_url: str
    decode_url: str
    proxy_url: str
    passed: bool = True

    def hand_off(self) -> Completion:
        self.console.print(f"\n[bold]2. Ask through the proxy about a story of {len(STORY.split())} words")
        self.console.print(display.indented(f"[italic]{QUESTION}\n"))
        with self.console.status("Introducing the engines to each other"):
            ask(self.proxy_url, QUESTION, "warm-up", Completion(), max_tokens=2)
        layers = len(layer_times(self.trace, "computed", since=0))
        before, answer = self._loaded("handoff"), Completion()

        def times() -> list[dict[int, float]]:
            return [layer_times(self.trace, event, answer.sent_at) for event in ("computed", "received")]

        def progress() -> RenderableType:
            computed, received = times()
            return display.progress(len(computed), len(received), layers, answer)

        with display.live(self.console, progress):
            ask(self.proxy_url, PROMPT, "hand-off", answer)

        computed, received = times()
        self.console.print()
        if computed and received:
            self.console.print(display.timeline(computed, received, self.console.width), "")
        self._check_loaded("handoff", before, answer, "from P")
        if computed and received:
            finish = max(computed.values())
            early = sum(arrival < finish for arrival in received.values())
            tail = 1000 * (max(received.values()) - finish)
            self._note(f"{early} of {layers} layers arrived while P was computing; the rest took {tail:.0f} ms more.")
        return answer

    def compare(self, handed_off: Completion) -> Completion:
        self.console.print("\n[bold]3. Ask P alone, which computes everything afresh")
        alone = self._stream(self.prefill_url, "alone")
        self._check_same(handed_off, alone)
        return alone

    def reuse(self, alone: Completion) -> None:
        self.console.print("\n[bold]4. Ask D alone, which finds in the pool what P has just computed")
        both_prompts = 2 * (alone.prompt_tokens // BLOCK_SIZE * BLOCK_SIZE)
        wait_for(lambda: counter(self.prefill_url, "ascend_kv_saved_tokens_total", path="pool") >= both_prompts, 10)
        before = self._loaded("pool")
        answer = self._stream(self.decode_url, "alone")  # With this salt, the hand-off's KV is of no use to D.
        self._check_loaded("pool", before, answer, "from the pool")
        self._check_same(answer, alone)
        reused, afresh = answer.first_token_seconds, alone.first_token_seconds
        self._note(f"The first token took {reused:.2f} s, against {afresh:.2f} s in step 3.")

    def _note(self, text: str) -> None:
        self.console.print(display.indented(f"  {text}"))

    def _stream(self, url: str, salt: str) -> Completion:
        answer, spinner = Completion(), Spinner("dots", "reading the story")
        with display.live(self.console, lambda: display.indented(display.quoted(answer.text) or spinner)):
            return ask(url, PROMPT, salt, answer)

    def _loaded(self, path: str) -> tuple[int, int]:
        """The tokens and the bytes that D has loaded so far by this path."""
        tokens, size = (counter(self.decode_url, f"ascend_kv_{unit}_total", path=path) for unit in ("tokens", "bytes"))
        return tokens, size

    def _check_loaded(self, path: str, before: tuple[int, int], answer: Completion, source: str) -> None:
        wait_for(lambda: self._loaded(path) != before, seconds=5)
        tokens, size = (now - earlier for now, earlier in zip(self._loaded(path), before, strict=True))
        self._check(
            tokens > 0 and size > 0,
            f"D took the KV of {tokens:,} of the prompt's {answer.prompt_tokens:,} tokens {source}: "
            f"{size / 2**20:.1f} MiB.",
        )

    def _check_same(self, answer: Completion, alone: Completion) -> None:
        distance = answer.distance(alone)
        if answer.tokens == alone.tokens:
            text = f"The same {len(alone.tokens)} tokens; log-probabilities differ by at most {distance:.1e}"
            text += f" (limit {self.tolerance:g})."
        else:
            text = "The answers differ."
        self._check(distance <= self.tolerance, text)

    def _check(self, passed: bool, text: str) -> None:
        self.passed &= passed
        self.console.print(display.verdict(passed, text))


def _fetched(model: str) -> str:
    """Downloads once, instead of once for each engine."""
    if os.path.isdir(model):
        return model
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
    try:
        return str(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # The library passes on those of its HTTP client, which differs between versions.
        raise LaunchError(f"Cannot fetch {model}: {error}\nSet HF_ENDPOINT, or give a folder with --model.") from None
