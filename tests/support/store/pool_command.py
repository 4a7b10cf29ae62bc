"""Runs `ascend-kv pool` and its subcommands in the test's process."""

import json

from typer.testing import CliRunner

from vllm_ascend_kv.cli import app


def invoke(*arguments):
    """What it prints, and the error that it ends with."""
    result = CliRunner().invoke(app, ["pool", *map(str, arguments)])
    return result.output if result.exit_code == 0 else result.output + str(result.exception)


def flags_for(pool):
    return "--master", pool.address, "--metrics-port", pool.metrics_port


def usage_of(pool):
    return json.loads(invoke("usage", "--json", *flags_for(pool)))
