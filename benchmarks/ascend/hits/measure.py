"""Takes each store through the links of a case, and reports the runs."""

import contextlib
import dataclasses
import sys

from benchmarks.ascend.cases import TOKENS
from benchmarks.ascend.engines.process import Failed
from benchmarks.ascend.hits.contenders import OURS
from benchmarks.ascend.hits.deployment import Deployment
from benchmarks.ascend.measure import cause_of, median
from benchmarks.ascend.report import number, table

_HEADINGS = (
    *("Case", "Link", "Wire, ms", "Pool hit, ms", "vllm-ascend's mode", "Our host hit, ms"),
    *("Pool hit: host CPU, ms", "Model thread, ms", "Device tasks"),
)


def measure(case, links, stores, board, repeats):
    """A row for each link. Its "runs" has each store's median for each tier, if that store then passed the check."""
    rows = {link: _empty_row(case, link) for link in links}
    for store in stores:
        # Only ours looks at the link mode and the chip, and needs an engine for each.
        for shared in ([link] for link in links) if store is OURS else [links]:
            print(f"{case.name}, {shared[0].name}: {store.name}", file=sys.stderr)
            try:
                for link, runs in _runs(store, case, shared, board, repeats).items():
                    rows[link]["runs"][store.name] = runs
            except Failed as error:
                print(f"{store.name} on {case.name}: {error}", file=sys.stderr)
                for link in shared:
                    rows[link]["errors"][store.name] = cause_of(error)
    return list(rows.values())


def _empty_row(case, link):
    wire_ms = round(1000 * link.costs.wire_seconds(case.request_bytes(TOKENS)), 2)
    return {"case": case.name, "link": link.name, "wire_ms": wire_ms, "runs": {}, "errors": {}}


def _runs(store, case, links, board, repeats):
    with contextlib.closing(Deployment(store, case, links[0], board)) as deployment:

        def figures(tier, link):
            run = median([deployment.time(tier, link) for _ in range(repeats)])
            return {name: round(value, 2) for name, value in dataclasses.asdict(run).items()}

        deployment.warm_up()
        runs = {link: {tier: figures(tier, link) for tier in store.tiers} for link in links}
        deployment.check()
        return runs


def markdown(rows):
    key = "Each pair is ours / the faster mode of vllm-ascend's store, which has no host tier."
    return table(_HEADINGS, map(_line, rows), key, rows)


def _line(row):
    runs = row["runs"]
    peer = min(runs.keys() - {OURS.name}, key=lambda name: runs[name]["pool"]["ms"], default="-")

    def figure(store, tier, name):
        return number(runs[store][tier][name] if store in runs else None, int(name != "device_tasks"))

    def pair(name):
        return " / ".join(figure(store, "pool", name) for store in (OURS.name, peer))

    times = number(row["wire_ms"]), pair("ms"), peer, figure(OURS.name, "host", "ms")
    return row["case"], row["link"], *times, *map(pair, ("host_cpu_ms", "model_thread_ms", "device_tasks"))
