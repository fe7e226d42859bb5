"""The `--plan` option, which several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from vllm_loop_plugin.cli.errors import fail

if TYPE_CHECKING:
    from vllm_loop_plugin.tools.plans.given import GivenPlan

PLAN_HELP = (
    "The layers to run, like 0:18,12:18@0.5,18:30, or the path of a mergekit YAML or of a JSON "
    "file with loop_settings. It replaces a plan in config.json."
)
PlanOption = Annotated[str | None, typer.Option("--plan", metavar="PLAN", help=PLAN_HELP)]


def given_plan(
    plan: str | None, model: str, revision: str | None = None, *, status: int = 1
) -> "GivenPlan | None":
    """Exits with `status` for a bad plan, and warns of one that was written for another model."""
    if plan is None:
        return None
    from vllm_loop_plugin.tools.plans.given import read_plan

    try:
        given = read_plan(plan)
    except ValueError as error:
        fail(error, status)
    used = f"{model}@{revision}" if revision else model
    if given.model not in (None, model, used):
        note = f"{plan} was written for {given.model}. Its plan is applied to {used}."
        typer.echo(f"Warning: {note}", err=True)
    return given
