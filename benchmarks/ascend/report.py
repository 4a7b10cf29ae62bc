"""Turns cells into JSON rows, and those into a Markdown table."""

import dataclasses

from benchmarks.ascend.contenders import OURS

_USAGE = ("host_cpu_ms", "model_thread_ms", "device_tasks")
_HEADINGS = (
    *("Case", "Link", "Cache", "Requests", "Wire, ms", "Whole, ms", "vllm-ascend's mode", "Exposed, ms"),
    *("Host CPU, ms", "Model thread, ms", "Device tasks"),
)


def _best_peer(runs):
    return min((name for name in runs if name != OURS.name), key=lambda name: runs[name].ms, default=None)


def _figures(side, cell, whole_name, paced_name):
    whole, paced = cell.whole.get(whole_name), cell.paced.get(paced_name)
    both = [runs[whole_name] for runs in (cell.whole, cell.paced) if whole_name in runs]
    figures = {"ms": whole and whole.ms, "exposed_ms": paced and paced.ms}
    figures |= {name: max((getattr(run, name) for run in both), default=None) for name in _USAGE}
    return {f"{side}_{name}": _rounded(value) for name, value in figures.items()}


def _rounded(value):
    return None if value is None else round(value, 2)


def row(cell):
    load, peer, exposed_peer = cell.load, _best_peer(cell.whole), _best_peer(cell.paced)
    return {
        "case": cell.case.name,
        "link": cell.link.name,
        "cache": load.cache,
        "requests": load.requests,
        "pace_ms": 1000 * load.pace,
        "wire_ms": _rounded(1000 * cell.link.wire_seconds(load.requests * cell.case.request_bytes(load.tokens))),
        **_figures("ours", cell, OURS.name, OURS.name),
        **_figures("peer", cell, peer, exposed_peer),
        "peer": peer,
        "peer_exposed": exposed_peer,
        "runs": {
            kind: {name: {k: _rounded(v) for k, v in dataclasses.asdict(run).items()} for name, run in runs.items()}
            for kind, runs in (("whole", cell.whole), ("paced", cell.paced))
        },
        "errors": cell.errors,
    }


def number(value, digits=1):
    return "-" if value is None else f"{value:,.{digits if value < 100 else 0}f}"


def _pair(row, name, digits=1):
    return " / ".join(number(row[f"{side}_{name}"], digits) for side in ("ours", "peer"))


def table(headings, lines, key, rows):
    """In Markdown, followed by the `key` and the errors of the `rows`."""
    lines = headings, ["---"] * len(headings), *lines
    errors = (f"- {name}, {row['case']}: {error}" for row in rows for name, error in row["errors"].items())
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", key, *dict.fromkeys(errors)])


def markdown(rows):
    lines = []
    for row in rows:
        modes = ", ".join(dict.fromkeys(filter(None, (row["peer"], row["peer_exposed"])))) or "-"
        cell = row["case"], row["link"], row["cache"], str(row["requests"])
        times = number(row["wire_ms"]), _pair(row, "ms"), modes, _pair(row, "exposed_ms")
        usage = _pair(row, "host_cpu_ms"), _pair(row, "model_thread_ms"), _pair(row, "device_tasks", 0)
        lines.append((*cell, *times, *usage))
    key = "Each pair is ours / vllm-ascend's best. Of two modes, the second has the least exposed time."
    return table(_HEADINGS, lines, key, rows)
