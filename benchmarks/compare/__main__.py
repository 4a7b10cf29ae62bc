"""The hand-off connectors beside their peers and a single engine, on one model, in interleaved repeats.

latency   Time to first token, the gap after P's reply, and P's slowdown, for each block size and prompt length.
link      The same over a link so slow that the transfer takes half as long as the prefill. Needs `unshare` and `tc`.
burst     16 requests at once from `vllm bench serve`, on a fragmented cache.
arrivals  The time between tokens on D while another request arrives.
idle      The CPU time of idle engines.
hook      The model thread's time in a layer's hooks.
scaling   Time and memory at ten times the prompt length, requests and peers.
store     Runs `python -m benchmarks.store hits`.
report    Measures nothing. Like every run, it prints the tables and draws the plot from the results file.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.compare import latency, link, load, plot, processes, report
from benchmarks.compare.contenders import CONTENDERS, SINGLE
from benchmarks.compare.fleet import deploy
from harness.serving.models import MODELS, model_path

SECTIONS = ("latency", "link", "burst", "arrivals", "idle", "hook", "scaling", "store")
LOCAL_SECTIONS = ("link", "idle")  # They need engines that the benchmark has started.
TOKEN_BYTES = 128 << 10  # The KV-heavy model's.


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="by default, all")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--repeats", type=int, default=5, help="short prompts take twice as many, slow measurements half")
    add("--lengths", nargs="+", type=int, default=[128, 1024, 2048], help="prompt lengths for latency")
    add("--length", type=int, default=1024, help="the prompt length for link and arrivals")
    add("--burst-length", type=int, default=256)
    add("--block-sizes", nargs="+", type=int, default=[16, 128], help="link takes the last; the rest, the first")
    add("--model", default="kv_heavy", help="a path, or the name that running engines serve")
    add("--token-bytes", type=int, default=TOKEN_BYTES, help="the model's KV for one token")
    add("--running", action="append", metavar="NAME=P_URL,D_URL", help="use running engines; single takes one URL")
    add("--host", default="127.0.0.1", help="this machine's address, at which running engines call back")
    add("--results", type=Path, default=Path("build/compare.json"), help="a run replaces only its own sections")
    add("--plot", type=Path, default=Path("build/compare.png"))
    options = parser.parse_args()

    if unknown := set(options.sections) - {*SECTIONS, "report"}:
        parser.error(f"there is no section {' or '.join(sorted(unknown))}; choose from {', '.join(SECTIONS)}, report")
    if min(options.repeats, options.length, options.burst_length, *options.lengths, *options.block_sizes) < 1:
        parser.error("repeats, lengths and block sizes must be positive")
    options.contenders = list(dict.fromkeys([SINGLE, *options.contenders]))
    if options.running:
        pairs = (each.partition("=") for each in options.running)
        options.running = {name: urls.split(",") for name, _, urls in pairs}
        for name, urls in options.running.items():
            if name not in CONTENDERS or len(urls) != (1 if name == SINGLE else 2):
                parser.error(f"--running takes single=URL, or NAME=P_URL,D_URL for one of {', '.join(CONTENDERS)}")
        if SINGLE not in options.running or len(options.block_sizes) != 1:
            parser.error("--running needs single=URL, to check the answers, and the engines' one --block-sizes")
        if set(options.sections) & set(LOCAL_SECTIONS):
            parser.error(f"{' and '.join(LOCAL_SECTIONS)} cannot measure engines that already run")
    options.sections = options.sections or (["latency", "burst", "arrivals"] if options.running else list(SECTIONS))
    return options


class Results(dict):
    """Samples by section. The file is written after each, so a failure loses only the section in progress."""

    def __init__(self, path):
        super().__init__(json.loads(path.read_text()) if path.exists() else {})
        self._path, self._renewed = path, set()

    def add(self, section, samples, **common):
        start, kept = time.monotonic(), self[section] if section in self._renewed else []
        self[section] = kept + [sample | common for sample in samples]
        self._renewed.add(section)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(self, indent=1))
        print(f"Measured {section} in {time.monotonic() - start:.0f} s", file=sys.stderr)


def repeated(repeats, measure, *arguments):
    for repeat in range(repeats):
        yield from (sample | {"repeat": repeat} for sample in measure(*arguments, repeat))


def over_a_slow_link(fleet, options, repeats):
    prefill = statistics.median(sample["ttft"] for sample in repeated(3, latency.measure, fleet[:1], options.length))
    nbytes = options.length * options.token_bytes
    with link.limited(nbytes / (prefill / 1000 / 2)):
        common = {"bytes": nbytes, "transfer": 1000 * link.seconds_to_send(nbytes)}
        yield from (sample | common for sample in repeated(repeats, latency.measure, fleet, options.length))


def measure_engines(options, results, block_size):
    wanted = {"latency"}
    wanted |= {"burst", "arrivals", "idle"} if block_size == options.block_sizes[0] else set()
    wanted |= {"link"} if block_size == options.block_sizes[-1] else set()
    if not (wanted := wanted & set(options.sections)):
        return
    fewer = options.repeats // 2 + 1
    tokens = max(*options.lengths, options.length) + 1024
    tokens = max(tokens, load.REQUESTS * (options.burst_length + 3 * block_size) if "burst" in wanted else 0)
    with deploy(options, block_size, tokens) as fleet:
        latency.warm_up(fleet)
        repeats = {
            n: 2 * options.repeats if n < 512 else fewer if n > 1024 else options.repeats for n in options.lengths
        }
        grid = (repeated(count, latency.measure, fleet, length) for length, count in repeats.items())
        sections = {  # The burst comes last, because it leaves the caches shuffled.
            "latency": (sample for samples in grid for sample in samples),
            "link": over_a_slow_link(fleet, options, fewer),
            "arrivals": repeated(fewer, load.arrivals, fleet, options.length),
            "idle": processes.idle(fleet),
            "burst": repeated(fewer, load.burst, fleet, options.model, options.burst_length),
        }
        for section, samples in sections.items():
            if section in wanted:
                results.add(section, samples, block_size=block_size)


def measure_store(repeats):
    command = [sys.executable, "-m", "benchmarks.store", "hits", f"--rounds={repeats}"]
    yield {"output": subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout}


def main():
    options = parse_options()
    if not options.running and options.sections != ["report"]:
        # Whatever needs the network comes before the namespace.
        built = {name: model_path(name) for name in ("gqa", "kv_heavy", options.model) if name in MODELS}
        options.model = built.get(options.model, options.model)
        for name in options.contenders:
            if wheels := CONTENDERS[name].wheels:
                wheels.fetch()
        if not link.isolate() and "link" in options.sections:
            sys.exit("The section link needs a network namespace, which this system does not allow. Name the others.")

    results = Results(options.results)
    for block_size in options.block_sizes:
        measure_engines(options, results, block_size)
    if "store" in options.sections:
        results.add("store", measure_store(options.repeats))
    for section in ("hook", "scaling"):
        if section in options.sections:
            from benchmarks.compare import overhead  # It imports vLLM.

            results.add(section, getattr(overhead, section)(options.repeats))

    print(report.render(results))
    plot.draw(results, options.plot)


if __name__ == "__main__":
    main()
