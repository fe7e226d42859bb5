"""The `vllm-loop` command. vLLM is imported only by the commands that start an engine."""

import typer

from vllm_loop_plugin.cli.demo import demo
from vllm_loop_plugin.cli.quantize import quantize

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(quantize)


@app.callback()
def _commands() -> None:
    """Looped models for vLLM."""
