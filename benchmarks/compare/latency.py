"""One request at a time: time to first token, the gap after P's reply, and P's own time."""

import itertools
import statistics

from benchmarks.compare.client import check_answer, fresh_prompt, must_load, stream
from benchmarks.compare.contenders import SINGLE
from benchmarks.compare.fleet import in_turn
from harness.serving.evidence import eventually

TOKENS = 4


def warm_up(fleet):
    """Peers meet, and threads and connections come to life."""
    for deployment in in_turn(fleet, 0):
        for length in (200, 20):
            stream(deployment.url, fresh_prompt(length), 2)


def measure(fleet, length, repeat):
    """Yields a sample, in ms, for each deployment. All get the same prompt."""
    prompt, answers, samples = fresh_prompt(length), {}, {}
    for deployment in in_turn(fleet, repeat):
        with must_load(deployment, length - 1):
            answer = answers[deployment.name] = stream(deployment.url, prompt, TOKENS)
        first = answer.times[0]
        seconds = {"ttft": first - answer.sent, "step": statistics.median(intervals(answer.times))}
        if tap := deployment.tap:
            answered = eventually(lambda tap=tap: tap.answered)
            seconds |= {"prefill": answered - tap.asked, "gap": first - answered}
        samples[deployment.name] = {key: 1000 * value for key, value in seconds.items()}
    for name, sample in samples.items():
        yield {"name": name, "length": length, **sample, "error": check_answer(name, answers[name], answers[SINGLE])}


def intervals(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]
