"""Time to first token as a multiple of the single engine's, in every setting that was measured."""

from benchmarks.compare.contenders import CONTENDERS, SINGLE
from benchmarks.compare.report import by_contender, grouped, median, with_ratios

COLOURS = {
    "layerwise": "#0b5cad",
    "pull": "#7db7e8",
    "vllm-ascend": "#d95f02",
    "mooncake": "#7a7a7a",
    "nixl": "#c4c4c4",
}


def _settings(results):
    for (block, length), own in grouped(with_ratios(results.get("latency", [])), "block_size", "length").items():
        yield f"{length:,} tokens\nblocks of {block}", own
    if samples := results.get("link"):
        yield f"{samples[0]['length']:,} tokens\nslow link", list(with_ratios(samples))
    if samples := results.get("burst"):
        yield "16 at once\nfragmented", list(with_ratios([each | {"ttft": each["median"]} for each in samples]))


def draw(results, path):
    if not (settings := dict(_settings(results))):
        return
    from matplotlib.figure import Figure

    figure = Figure((max(7, 1.3 * len(settings)), 4.2), layout="constrained")
    axes, width, bars = figure.subplots(), 0.8 / len(COLOURS), {}
    for position, samples in enumerate(settings.values()):
        contenders = {name: own for name, own in by_contender(samples).items() if name != SINGLE}
        for index, (name, own) in enumerate(contenders.items()):
            middle, values = median(own, "of_single"), [sample["of_single"] for sample in own]
            x, spread = (
                position + (index - (len(contenders) - 1) / 2) * width,
                [[middle - min(values)], [max(values) - middle]],
            )
            bars[CONTENDERS[name].label] = axes.bar(
                x, middle, width, yerr=spread, color=COLOURS[name], error_kw={"lw": 0.7}
            )
    axes.axhline(1, color="black", linewidth=0.7, linestyle="--")
    axes.set_xticks(range(len(settings)), list(settings))
    axes.set_ylabel("Multiple of a single engine's")
    axes.set_title("Time to first token (median, lowest and highest; lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(COLOURS), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
