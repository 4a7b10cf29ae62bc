"""Turns samples into Markdown tables. A figure is a median, with the lowest and highest sample in brackets."""

import statistics
from collections import defaultdict

from benchmarks.compare import paper
from benchmarks.compare.contenders import CONTENDERS, SINGLE

MODEL_LAYERS = 32  # The KV-heavy model's.


def grouped(samples, *keys):
    groups = defaultdict(list)
    for sample in samples:
        groups[tuple(sample[key] for key in keys) if len(keys) > 1 else sample[keys[0]]].append(sample)
    return groups


def by_contender(samples):
    groups = grouped(samples, "name")
    return {name: groups[name] for name in CONTENDERS if name in groups}


def with_ratios(samples):
    """Each sample is compared with the single engine's for the same prompt, seconds apart."""
    for group in grouped(samples, "block_size", "length", "repeat").values():
        (single,) = by_contender(group)[SINGLE]
        for sample in group:
            ratios = {"of_single": sample["ttft"] / single["ttft"]}
            if "gap" in sample:
                ratios["steps"] = sample["gap"] / sample["step"]
                ratios["slowdown"] = 100 * (sample["prefill"] / single["ttft"] - 1)
            if "gap" in sample and "transfer" in sample:
                ratios["hidden"] = 100 * (1 - (sample["gap"] - sample["step"]) / sample["transfer"])
                layers = MODEL_LAYERS if CONTENDERS[sample["name"]].layerwise else 1
                exposed = paper.exposed(single["ttft"], sample["transfer"], layers)
                ratios["predicted"] = single["ttft"] + exposed + sample["step"]
            yield sample | ratios


def median(samples, key):
    return statistics.median(sample[key] for sample in samples)


def figure(samples, key, digits=0, spread=True):
    if not (values := [sample[key] for sample in samples if key in sample]):
        return ""
    low, middle, high = (f"{pick(values):z,.{digits}f}" for pick in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if spread else middle


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"{title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def contender_table(title, samples, columns):
    """`columns` maps a heading to the arguments of `figure`."""
    rows = [
        [CONTENDERS[name].label, *(figure(own, *column) for column in columns.values())]
        for name, own in by_contender(samples).items()
    ]
    return table(title, ["", *columns], rows)


def latency(samples):
    cells = grouped(with_ratios(samples), "block_size", "length")
    names = list(by_contender(samples))

    def grid(title, text, names):
        rows = [[block, f"{n:,}", *(text(by_contender(own)[x]) for x in names)] for (block, n), own in cells.items()]
        return table(title, ["Block", "Tokens", *(CONTENDERS[name].label for name in names)], rows)

    def gap(own):
        return figure(own, "steps", 2) or f"a step is {figure(own, 'step', spread=False)} ms"

    yield grid("Time to first token, in ms:", lambda own: figure(own, "ttft"), names)
    yield grid("The same, as a multiple of the single engine's:", lambda own: figure(own, "of_single", 2), names[1:])
    yield grid("From P's reply to D's first token, in that D's own decode steps:", gap, names)
    yield grid("P's slowdown, in percent:", lambda own: figure(own, "slowdown", 1), names[1:])


def link(samples):
    nbytes, milliseconds = samples[0]["bytes"], samples[0]["transfer"]
    title = f"A plain socket moves the prompt's {nbytes >> 20} MiB in {milliseconds:.0f} ms"
    columns = {
        "First token, ms": ("ttft",),
        "On paper, ms": ("predicted", 0, False),
        "Gap, ms": ("gap",),
        "Transfer hidden, %": ("hidden",),
        "P's slowdown, %": ("slowdown", 1),
    }
    yield contender_table(f"{title} ({nbytes * 8e-6 / milliseconds:.2f} Gbit/s):", with_ratios(samples), columns)
    rows = [
        [name, devices, f"{hits:.0%}", f"{rate:,.0f}", f"{ratio:.3f}", f"{gain:.3f}"]
        for name, devices, hits, rate, ratio, gain in paper.predictions()
    ]
    header = ["Model", "Devices a link", "Cached on P", "Tokens/s", "Transfer / prefill", "Layerwise / pull"]
    yield table("On paper, at 200 Gbit/s:", header, rows)


def burst(samples):
    columns = {"Median first token, ms": ("median",), "p99, ms": ("p99",), "Requests/s": ("rate", 2)}
    yield contender_table(f"16 prompts of {samples[0]['length']} tokens at once:", samples, columns)


def arrivals(samples):
    samples = [each | {"ratio": each["busy"] / each["quiet"]} for each in samples]
    columns = {
        "Quiet, ms": ("quiet", 1),
        "During an arrival, ms": ("busy", 1),
        "Ratio": ("ratio", 2),
        "Ratio without waiting for a core": ("net", 2),
    }
    yield contender_table("Mean time between tokens on D:", samples, columns)


def idle(samples):
    yield contender_table(
        "An idle engine's scheduler and workers, without Gloo's threads:", samples, {"% of a core": ("percent", 2)}
    )


def hook(samples):
    groups = grouped(samples, "requests")
    row = ["µs", *(figure(own, "microseconds", 1) for own in groups.values())]
    yield table("The model thread's time in both hooks of a layer:", ["Requests in the step", *groups], [row])


def scaling(samples):
    rows = []
    for dimension, own in grouped(samples, "dimension").items():
        (small, before), (large, after) = grouped(own, "size").items()
        rows.append([f"{small:,} to {large:,} {dimension}"])
        for key in ("ms", "kib"):
            first, second = median(before, key), median(after, key)
            rows[-1] += [f"{first:,.0f} to {second:,.0f}", f"{second / first:.1f}"]
    yield table("Ten times the load:", ["", "CPU time, ms", "Factor", "Peak memory, KiB", "Factor"], rows)


def store(samples):
    yield f"```\n{samples[0]['output'].strip()}\n```"


def render(results):
    sections = (latency, link, burst, arrivals, idle, hook, scaling, store)
    return "\n\n".join(text for each in sections if results.get(each.__name__) for text in each(results[each.__name__]))
