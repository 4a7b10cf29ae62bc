"""Asks the engines, and reads what they report."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
from prometheus_client.parser import text_string_to_metric_families

from vllm_ascend_kv.launch.supervisor import LaunchError

ANSWER_TOKENS = 64
TIMEOUT_SECONDS = 600

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open  # Loopback, whatever http_proxy says.


@dataclass
class Completion:
    """One streamed answer. The main thread fills it in, while the display's thread reads it to redraw."""

    sent_at: float = field(default_factory=time.time)
    first_token_seconds: float = 0.0
    prompt_tokens: int = 0
    text: str = ""
    tokens: list[str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def distance(self, other: "Completion") -> float:
        """The largest difference between log-probabilities; infinite if the tokens differ or there are none."""
        if not self.tokens or self.tokens != other.tokens:
            return float("inf")
        return float(numpy.abs(numpy.subtract(self.logprobs, other.logprobs)).max())  # Unlike max(), it keeps a NaN.


def ask(url: str, prompt: str, salt: str, answer: Completion, max_tokens: int = ANSWER_TOKENS) -> Completion:
    """Fills in `answer` as it streams. Requests share cached KV only if they have the same `salt`."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "stop": ["."],
        "include_stop_str_in_output": True,
        "temperature": 0,
        "logprobs": True,
        "return_tokens_as_token_ids": True,
        "cache_salt": salt,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with _open(request, timeout=TIMEOUT_SECONDS) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    _absorb(answer, json.loads(line.removeprefix(b"data: ")))
    except urllib.error.HTTPError as error:
        raise LaunchError(f"The request failed: {error.read().decode(errors='replace')}") from None
    except (OSError, http.client.HTTPException) as error:
        raise LaunchError(f"The request to {url} failed: {error}") from None
    return answer


def _absorb(answer: Completion, event: dict[str, Any]) -> None:
    if "error" in event:
        raise LaunchError(f"The request failed: {event['error']}")
    if event.get("usage"):
        answer.prompt_tokens = event["usage"]["prompt_tokens"]
    for choice in event["choices"]:
        answer.first_token_seconds = answer.first_token_seconds or time.time() - answer.sent_at
        answer.text += choice["delta"].get("content") or ""
        for entry in (choice.get("logprobs") or {}).get("content") or ():
            answer.tokens.append(entry["token"])
            answer.logprobs.append(entry["logprob"])


def counter(url: str, name: str, **labels: str) -> int:
    with _open(f"{url}/metrics", timeout=TIMEOUT_SECONDS) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return int(sum(sample.value for sample in samples if labels.items() <= sample.labels.items()))


def wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)


def layer_times(trace: Path, event: str, since: float) -> dict[int, float]:
    """For each layer, the seconds from `since` to its last such event."""
    complete_lines = trace.read_text().split("\n")[:-1]
    records = (json.loads(line) for line in complete_lines)
    return {r["layer"]: r["time"] - since for r in records if r["event"] == event and r["time"] >= since}
