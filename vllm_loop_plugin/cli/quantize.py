"""`vllm-loop quantize`: a 4-bit checkpoint from a 16-bit one."""

import os
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_loop_plugin.cli.errors import fail, writing_to
from vllm_loop_plugin.cli.plan_option import PlanOption, given_plan

if TYPE_CHECKING:
    from vllm_loop_plugin.tools.quantize.pipeline import Report

DEFAULT_RANK = 32


class Format(StrEnum):
    SVDQUANT_INT4 = "svdquant-int4"
    SVDQUANT_NVFP4 = "svdquant-nvfp4"
    AWQ = "awq"
    NVFP4 = "nvfp4"


def quantize(
    model: Annotated[str, typer.Argument(help="A folder or Hub name, not yet quantized.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    format: Annotated[Format, typer.Option(help="How weights are stored.")] = Format.SVDQUANT_INT4,
    plan: PlanOption = None,
    rank: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="The rank of SVDQuant's low-rank correction.",
            show_default=str(DEFAULT_RANK),
        ),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Text like what the model will read and write: plain text, JSON Lines, CSV, "
            "Parquet, or the name of a data set on the Hub.",
            show_default="built-in text",
        ),
    ] = None,
    calibration_columns: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="The columns that hold the text, a question before its answer.",
            show_default="found by their names",
        ),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub.")
    ] = None,
) -> None:
    """Write a 4-bit checkpoint for `vllm serve`.

    It runs on a GPU if there is one, a layer at a time.
    """
    if format in (Format.AWQ, Format.NVFP4) and rank:
        remedy = "Remove it, or change --format."
        fail(f"{format.name} has no low-rank correction for --rank to set. {remedy}")
    columns = [name for name in (calibration_columns or "").split(",") if name.strip()]
    if calibration_columns is not None and not (columns and calibration):
        fail("--calibration-columns names columns of --calibration. Give both, or remove it.")
    given = given_plan(plan, model, revision)
    # Hide these from transformers: its Qwen3.5 would use them, but they need a GPU and 16 bits.
    for package in ("fla", "causal_conv1d"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import torch

    from vllm_loop_plugin.tools.progress import Progress
    from vllm_loop_plugin.tools.quantize import pipeline

    target = pipeline.target_format(format.value, DEFAULT_RANK if rank is None else rank)
    out_dir = Path(os.path.expanduser(out_dir))
    try:
        with writing_to(out_dir), Progress() as progress:
            documents = pipeline.calibration_documents(calibration, columns, progress)
            report = pipeline.quantize(model, out_dir, target, documents, progress, revision, given)
    except torch.OutOfMemoryError:
        fail('The GPU is out of memory. Free it, or use the CPU: set CUDA_VISIBLE_DEVICES="".')
    typer.echo(_summary(report, out_dir))


def _summary(report: "Report", folder: Path) -> str:
    written, original = report.written_bytes / 1e6, report.original_bytes / 1e6
    return (
        f"Size:             {written:,.1f} MB, from {original:,.1f} MB\n"
        f"Bits per weight:  {report.bits / report.weights:.2f} with scales and any low-rank "
        f"correction ({report.stored_bits / report.weights:.2f} with the layout's padding)\n"
        f"KL divergence:    {report.kl_divergence:.4f} nats a token, on "
        f"{report.held_out_tokens:,} tokens not calibrated on\n"
        f"Serve it:         vllm serve {shlex.join([str(folder), *report.serving_flags])}"
    )
