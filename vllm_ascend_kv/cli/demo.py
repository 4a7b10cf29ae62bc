"""`ascend-kv demo`."""

from typing import Annotated

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(
    model: Annotated[str, typer.Option(help="A chat model's name or folder.")] = DEFAULT_MODEL,
) -> None:
    """Watch a prompt's KV move from one engine to another, and check the answer."""
    from rich.console import Console

    from vllm_ascend_kv.demo.script import run
    from vllm_ascend_kv.launch.supervisor import LaunchError

    console = Console(highlight=False)
    try:
        passed = run(console, model)
    except KeyboardInterrupt:
        console.print("\nStopped.")
        raise typer.Exit(130) from None
    except LaunchError as error:
        console.print(str(error), markup=False, soft_wrap=True)
        passed = False
    raise typer.Exit(0 if passed else 1)
