"""`vllm-loop export`: a model with its plan, as a folder to share."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from vllm_loop_plugin.cli.errors import writing_to
from vllm_loop_plugin.cli.no_engine import quietly_on_the_cpu
from vllm_loop_plugin.cli.plan_option import PlanOption, given_plan
from vllm_loop_plugin.tools.progress import Progress


def export(
    model: Annotated[str, typer.Argument(help="A folder or a Hub name.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    plan: PlanOption = None,
    expand: Annotated[
        bool,
        typer.Option(
            "--expand", help="Copy the layers out, into an ordinary checkpoint for any other tool."
        ),
    ] = False,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub.")
    ] = None,
    trust_remote_code: Annotated[
        bool,
        typer.Option("--trust-remote-code", help="Run the checkpoint's own code, to check it."),
    ] = False,
) -> None:
    """Write a model with its plan, as a folder that `vllm serve` takes with no flag.

    The weights are stored once, and a tool that lacks the plugin refuses the folder.
    """
    given, out_dir = given_plan(plan, model, revision), Path(os.path.expanduser(out_dir))
    os.environ["USE_HUB_KERNELS"] = "0"  # `--expand` tries layers in transformers' own PyTorch code
    # Hide these from transformers: its hybrid models would use them, but they need a GPU.
    for package in ("fla", "causal_conv1d", "mamba_ssm"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    with writing_to(out_dir), quietly_on_the_cpu(), Progress() as progress:
        from vllm_loop_plugin.tools.export import pipeline

        report = pipeline.export(
            model,
            out_dir,
            given,
            progress,
            expand=expand,
            revision=revision,
            trust_remote_code=trust_remote_code,
        )
    typer.echo(
        f"Plan:      {report.plan}\n"
        f"Size:      {report.written_bytes / 1e6:,.1f} MB\n"
        f"Serve it:  vllm serve {shlex.join([str(out_dir), *report.serving_flags])}"
    )
