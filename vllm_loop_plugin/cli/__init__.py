"""The `vllm-loop` command. A subcommand imports vLLM only when it runs."""

from typing import Annotated

import typer

from vllm_loop_plugin.cli.demo import demo
from vllm_loop_plugin.cli.doctor import doctor
from vllm_loop_plugin.cli.export import export
from vllm_loop_plugin.cli.inspect import inspect
from vllm_loop_plugin.cli.quantize import quantize
from vllm_loop_plugin.cli.speak import speak
from vllm_loop_plugin.cli.sweep import SweepCommand, sweep
from vllm_loop_plugin.cli.versions import print_versions

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(doctor)
app.command()(export)
app.command()(inspect)
app.command()(quantize)
app.command()(speak)
app.command(cls=SweepCommand)(sweep)


@app.callback()
def _commands(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=print_versions, is_eager=True, help="Print versions and the GPU."
        ),
    ] = False,
) -> None:
    """Looped models, 4-bit weights and speech for vLLM."""
