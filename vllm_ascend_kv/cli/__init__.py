"""The `ascend-kv` command. Each module is one subcommand, and imports what is slow only when it runs."""

import typer

from vllm_ascend_kv.cli import demo, doctor, pool, proxy, status, up

app = typer.Typer(
    help="KV-cache connectors for vLLM on Ascend NPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _require_a_subcommand() -> None:
    pass


app.command()(demo.demo)
app.command(context_settings=up.PASS_UNKNOWN_FLAGS)(up.up)
app.command()(proxy.proxy)
app.add_typer(pool.app, name="pool")
app.command()(status.status)
app.command()(doctor.doctor)


def main() -> None:
    app(prog_name="ascend-kv")
