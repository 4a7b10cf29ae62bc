"""Evaluates rules and queries with Prometheus's own promtool, which `make setup` installs."""

import json
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROMTOOL = ROOT / ".venv" / "promtool" / "promtool"
MONITORING = ROOT / "monitoring"


def run_promtool_tests(tests, rule_files=()):
    """`tests` are groups of `promtool test rules`, whose series have one sample a minute."""
    with tempfile.NamedTemporaryFile("w") as file:
        groups = [{"interval": "1m", **test} for test in tests]
        json.dump({"rule_files": list(map(str, rule_files)), "evaluation_interval": "1m", "tests": groups}, file)
        file.flush()
        result = subprocess.run([PROMTOOL, "test", "rules", file.name], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def input_series(values_by_series):
    return [{"series": series, "values": values} for series, values in values_by_series.items()]
