"""`vllm-loop inspect`: what a model needs and what would stop it, before any weight is read."""

import json
import os
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from vllm_loop_plugin.cli.no_engine import quietly_on_the_cpu
from vllm_loop_plugin.cli.plan_option import PlanOption, given_plan
from vllm_loop_plugin.cli.plan_picture import LEGEND, plan_rows

if TYPE_CHECKING:
    from vllm_loop_plugin.tools.inspect.report import Report
    from vllm_loop_plugin.tools.plans.given import GivenPlan


def _json_object(text: str) -> dict[str, Any]:
    try:
        values, cause = json.loads(text), "it must be a JSON object."
    except (ValueError, RecursionError) as error:
        values, cause = None, f"it is not JSON ({error})."
    if not isinstance(values, dict):
        raise typer.BadParameter(cause, param_hint="--hf-overrides")
    return values


def inspect(
    model: Annotated[str, typer.Argument(help="A folder or a Hub name.")],
    plan: PlanOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GIB", min=0.001, max=1e6, help="Count the requests that fit a GPU."),
    ] = None,
    max_model_len: Annotated[
        int | None, typer.Option(min=1, help="Tokens in a request; the model's most by default.")
    ] = None,
    hf_overrides: Annotated[str, typer.Option(metavar="JSON", help="As for vLLM.")] = "{}",
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub.")
    ] = None,
    trust_remote_code: Annotated[
        bool,
        typer.Option("--trust-remote-code", help="Run the checkpoint's own code."),
    ] = False,
) -> None:
    """Show a model's plan, formats and memory, and what would stop its load (exit status 1).

    It builds the model with vLLM's own code, but reads no weights and uses no GPU.
    """
    overrides = _json_object(hf_overrides)
    if plan is not None and "loop_settings" in overrides:
        cause = "it has loop_settings, and --plan is given too. Remove one of them."
        raise typer.BadParameter(cause, param_hint="--hf-overrides")
    given = given_plan(plan, model, revision, status=2)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with quietly_on_the_cpu():
        from vllm_loop_plugin.tools.inspect.report import Report, inspect_model

        try:
            if given:
                overrides["loop_settings"] = _loop_settings(given, model, revision, overrides)
        except (OSError, ValueError) as error:
            report = Report(model, problems=[str(error)])
        else:
            report = inspect_model(
                model, overrides, gpu_memory, max_model_len, revision, trust_remote_code
            )
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _show(Console(highlight=False, markup=False, emoji=False, soft_wrap=True), report)
    if report.problems:
        raise typer.Exit(1)


def _loop_settings(
    plan: "GivenPlan", model: str, revision: str | None, overrides: dict[str, Any]
) -> dict[str, Any]:
    from vllm_loop_plugin.checkpoint.reader import Checkpoint
    from vllm_loop_plugin.tools.inspect.files import read_config

    config = read_config(Checkpoint(model, revision))
    for key, value in overrides.items():  # vLLM merges an override into a nested config
        is_nested = key.endswith("_config") and isinstance(config.get(key), dict)
        config[key] = config[key] | value if is_nested and isinstance(value, dict) else value
    return plan.loop_settings(config)


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:,.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _show_plan(console: Console, report: "Report") -> None:
    slices, count = [range(*ends) for ends in report.slices], report.stored_layers or 0
    console.print(f"\nPlan: {report.visits} visits of {count} stored layers", style="bold")
    for row in plan_rows(zip(slices, report.scales, strict=True), count):
        console.print(f"  {row}")
    if report.routed_layers:
        marks = "".join("^" if layer in report.routed_layers else " " for layer in range(count))
        console.print(f"  {marks}  routers")
    if report.caches:
        kinds = Counter(report.caches[layer] for layers in slices for layer in layers)
        legend = ", ".join(f"{kind[0].upper()} {kind} x {visits}" for kind, visits in kinds.items())
        console.print(f"  {''.join(kind[0].upper() for kind in report.caches)}  {legend}")
    console.print(f"  {LEGEND}", style="dim")


def _show_table(console: Console, title: str, rows: dict[str, str]) -> None:
    table = Table("", "", box=None, show_header=False, padding=(0, 0, 0, 2))
    table.columns[1].justify = "right"
    for row in rows.items():
        table.add_row(*row)
    if rows:
        console.print(f"\n{title}", style="bold")
        console.print(table)


def _show(console: Console, report: "Report") -> None:
    console.print(f"{report.model}: {report.kind or 'not read'}", style="bold")
    if report.slices:
        _show_plan(console, report)
    for title, sizes in {"On disk": report.formats, "Draft heads": report.draft_heads}.items():
        _show_table(console, title, {name: _size(size) for name, size in sizes.items()})
    needs = {
        "Weights": report.weight_bytes,
        "Cache for a token": report.cache_bytes_per_token,
        "State for a sequence": report.state_bytes_per_sequence or None,
        f"A request of {report.max_model_len or 0:,} tokens": report.bytes_per_request,
    }
    rows = {label: _size(size) for label, size in needs.items() if size is not None}
    if report.requests_that_fit is not None and report.gpu_memory_bytes:
        label = f"Such requests in {_size(report.gpu_memory_bytes)}"
        rows[label] = f"about {report.requests_that_fit:,}"
    _show_table(console, "Memory", rows)
    if report.command:
        console.print("\nServe it with", style="bold")
        console.print(f"  {report.command}")
    for warning in report.warnings:
        console.print(f"\nWarning: {warning}")
    verdict = "No problem found" + (", but see the warnings." if report.warnings else ".")
    console.print("\nProblems" if report.problems else f"\n{verdict}", style="bold")
    for problem in report.problems:
        console.print(f"  - {problem}")
