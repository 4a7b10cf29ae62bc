"""One timed, streamed completion, and the check of its answer."""

import contextlib
import http.client
import json
import random
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

# In bfloat16, D's step over the last prompt token rounds differently from a prefill.
LOGPROB_TOLERANCE = 0.25


class WrongAnswer(Exception):
    """A contender's answer failed a check, so its times mean nothing."""


@dataclass
class Answer:
    """A streamed completion, with the times at which it was asked for and arrived."""

    sent: float = 0.0
    times: list[float] = field(default_factory=list)  # Each token's arrival.
    tokens: list[str] = field(default_factory=list)
    logprobs: list[dict[str, float]] = field(default_factory=list)  # For each token, the likeliest ones.


def fresh_prompt(length):
    """Ordinary tokens of any common vocabulary, and never a prefix that an engine has cached."""
    return random.choices(range(1000, 30000), k=length)


def stream(url, prompt, max_tokens, answer=None, until=lambda: False):
    """`answer`, if given, is filled as the tokens arrive."""
    answer = answer or Answer()
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    data = json.dumps(body | {"logprobs": 5, "return_tokens_as_token_ids": True}).encode()
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)) as connection:
        connection.connect()
        answer.sent = time.perf_counter()
        connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise WrongAnswer(f"{url} answered {response.status}: {response.read()[:500]!r}")
        for line in response:
            if line.startswith(b"data: {"):
                _add(answer, time.perf_counter(), json.loads(line[6:]))
            if until():
                return answer
    if len(answer.tokens) != max_tokens:
        raise WrongAnswer(f"{url} sent {len(answer.tokens)} tokens of {max_tokens}")
    return answer


def _add(answer, now, event):
    if "choices" not in event:
        raise WrongAnswer(f"the stream ended with {event}")
    if logprobs := event["choices"][0]["logprobs"]:
        answer.tokens += logprobs["tokens"]
        answer.logprobs += logprobs["top_logprobs"]
        answer.times += [now] * len(logprobs["tokens"])


def difference(got, expected):
    """The largest error in the log-probability of a token that either engine chose, until a near tie parts them."""
    largest = 0.0
    for ours, theirs, our_top, their_top in zip(
        got.tokens, expected.tokens, got.logprobs, expected.logprobs, strict=False
    ):
        for token in (ours, theirs):
            if token not in our_top or token not in their_top:
                return float("inf")
            largest = max(largest, abs(our_top[token] - their_top[token]))
        if ours != theirs:
            break
    return largest


def check_answer(name, got, expected):
    if (error := difference(got, expected)) > LOGPROB_TOLERANCE:
        raise WrongAnswer(f"{name} and the single engine differ by {error:.2f}: {got.tokens} and {expected.tokens}")
    return error


@contextlib.contextmanager
def must_load(deployment, tokens):
    """A silent recompute gives the right answer too, so D's own counter must show the tokens."""
    before = deployment.loaded_tokens()
    yield
    if deployment.tap and (loaded := deployment.loaded_tokens() - before) < tokens:
        raise WrongAnswer(f"{deployment.name} loaded {loaded:.0f} tokens, and should have loaded {tokens}")
