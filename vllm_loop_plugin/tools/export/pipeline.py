"""Exports a model with its plan, after running every check that can be made up front."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_loop_plugin.checkpoint.diagnose import DOWNLOAD_AGAIN
from vllm_loop_plugin.checkpoint.reader import INDEX, PICKLE_INDEX
from vllm_loop_plugin.loop.export_format import export_config
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.export.card import model_card
from vllm_loop_plugin.tools.export.expansion import Expansion
from vllm_loop_plugin.tools.folders.companions import companion_files, left_behind
from vllm_loop_plugin.tools.folders.output import Output, new_output
from vllm_loop_plugin.tools.folders.private import shareable
from vllm_loop_plugin.tools.folders.source import DESCRIPTIONS, Source
from vllm_loop_plugin.tools.inspect.report import inspect_model
from vllm_loop_plugin.tools.plans.given import GivenPlan
from vllm_loop_plugin.tools.plans.model_config import family_with_own_loop
from vllm_loop_plugin.tools.progress import Progress

_TEXT_ONLY, _TRUST = "--language-model-only", "--trust-remote-code"


@dataclass(frozen=True)
class Report:
    plan: Plan
    written_bytes: int
    serving_flags: list[str]


def export(
    model: str,
    folder: Path,
    given: GivenPlan | None,
    progress: Progress,
    *,
    expand: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Report:
    with new_output(folder) as output:
        source = Source(model, revision)
        settings = _loop_settings(source, given)
        _refuse_outside_shards(source)
        plan, flags = _judge_the_start(source, settings, trust_remote_code, progress)
        companion_files(source.folder, source.config)  # fails early on a broken file
        descriptions = {name: source.checkpoint.json(name) for name in source.quantization_files}
        if expand:
            expansion = Expansion(source, plan)
            config, notes = expansion.renumbered(expansion.config), expansion.notes
            descriptions = {name: expansion.renumbered(each) for name, each in descriptions.items()}
            _copy_files(source, output, [], expansion.size, progress)
            expansion.write(output, progress)
        else:
            config, notes = export_config(source.config, settings), []
            _copy_files(source, output, _weights_and_index(source), 0, progress)
        for name, content in descriptions.items():
            output.write_json(name, shareable(content))
        output.finish(config)
        card = model_card(source, plan, expand, flags, notes)
        (output.staging / "README.md").write_text(card, encoding="utf-8")
        if problem := _problem_in(output, flags):
            if not expand:
                raise ValueError(f"vLLM would refuse the export, so nothing was written: {problem}")
            notes = [*notes, f"It is exact in transformers, but vLLM would refuse it: {problem}"]
        size = sum(path.stat().st_size for path in output.staging.rglob("*") if path.is_file())
        output.publish()
    for note in notes:
        progress.say(f"Warning: {note}")
    return Report(plan, size, flags)


def _loop_settings(source: Source, given: GivenPlan | None) -> dict[str, Any]:
    if family := family_with_own_loop(source.config):
        raise ValueError(
            f"{source.name} cannot be exported: {family.title} has a loop of its own. Share its "
            f"checkpoint as it is, with the depth in {next(iter(family.settings))} in config.json."
        )
    settings = given.loop_settings(source.config) if given else source.config.get("loop_settings")
    if settings is None:
        raise ValueError(f"{source.name} has no loop_settings. Give a plan with --plan.")
    return settings


def _refuse_outside_shards(source: Source) -> None:
    """An index may name any path, and the export would then share that file."""
    for index in (INDEX, PICKLE_INDEX):
        for file in map(Path, set(source.checkpoint.index(index).values())):
            if file.is_absolute() or ".." in file.parts:
                raise ValueError(f"{index} names {file}, outside the model. {DOWNLOAD_AGAIN}")


def _judge_the_start(
    source: Source, settings: dict[str, Any], trust_remote_code: bool, progress: Progress
) -> tuple[Plan, list[str]]:
    """Refuses what vLLM would refuse. Returns the plan, and the flags that the model needs."""
    progress.say("Checking that vLLM can serve the plan.")
    stored, overrides = source.checkpoint, {"loop_settings": settings}
    for is_text_only in (False, True):  # A model that was tuned on text may lack its vision tower.
        report = inspect_model(
            stored.name, overrides, None, None, stored.revision, trust_remote_code, is_text_only
        )
        if not any(_TEXT_ONLY in problem for problem in report.problems):
            break
    if report.problems:
        raise ValueError(report.problems[0])
    for warning in report.warnings:
        progress.say(f"Warning: {warning}")
    flags = [_TEXT_ONLY] * is_text_only + [_TRUST] * trust_remote_code
    return Plan.parse(settings, report.stored_layers or 0), flags


def _problem_in(output: Output, flags: list[str]) -> str | None:
    folder = str(output.staging)
    report = inspect_model(folder, {}, None, None, None, _TRUST in flags, _TEXT_ONLY in flags)
    return next((problem.replace(folder, "the export") for problem in report.problems), None)


def _weights_and_index(source: Source) -> list[Path]:
    files = source.weight_files
    index = PICKLE_INDEX if files[0].suffix == ".bin" else INDEX
    listed = {source.folder / name for name in source.checkpoint.index(index).values()}
    return [*files, source.folder / index] if files[0] in listed else files


def _copy_files(
    source: Source, output: Output, weights: list[Path], more_bytes: int, progress: Progress
) -> None:
    """Copies `weights` and the model's small files, if `more_bytes` would also fit."""
    folder, shards = source.folder, source.weight_files
    files = [file for file in companion_files(folder, source.config) if file not in shards]
    output.require_space(more_bytes + sum(file.stat().st_size for file in (*files, *weights)))
    described = (folder / name for name in (*DESCRIPTIONS, *source.quantization_files))
    if left := left_behind(folder, [*files, *shards, *described]):
        progress.say(f"Not copied, since serving does not need them: {', '.join(left)}")
    for file in files:
        output.copy(file, file.relative_to(folder))
    advance = progress.task("Copying the weights", len(weights))
    for file in weights:
        output.copy(file, file.relative_to(folder))
        advance()
