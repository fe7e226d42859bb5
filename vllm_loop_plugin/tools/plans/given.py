"""Reads `--plan`. What is wrong with any model is refused before vLLM or PyTorch is imported."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_loop_plugin.base.validation import is_integer, json_object, short_repr
from vllm_loop_plugin.loop.plan import MAX_SCALE, MAX_VISITS, PLAN_KEYS, Plan
from vllm_loop_plugin.tools.plans import short_form
from vllm_loop_plugin.tools.plans.files import load_file, load_json
from vllm_loop_plugin.tools.plans.mergekit.recipe import SelfMerge, is_recipe, read_self_merge
from vllm_loop_plugin.tools.plans.mergekit.scales import scaled_plan

# Text that starts like this is a short form, right or wrong, unless a file has that name.
_SHORT_FORM = re.compile(r"[\s\[(-]*(\d+\s*([-:,@]|$)|:|$)")


@dataclass(frozen=True)
class GivenPlan:
    given: str  # as the user typed it
    settings: dict[str, Any]
    merge: SelfMerge | None = None  # it holds the scales, whose meaning depends on the model

    @property
    def model(self) -> str | None:
        """The model that a mergekit YAML names."""
        return self.merge.model if self.merge else None

    def loop_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """The plan for the model with this config.json. It takes no key from a stored plan."""
        from vllm_loop_plugin.loop.export_format import opened
        from vllm_loop_plugin.tools.plans import model_config

        config = opened(config)  # an export hides its model's type
        with _naming(self.given):
            settings = dict(self.settings)
            model_config.refuse_own_loop(config, settings)
            plan = Plan.parse(settings, model_config.count_layers(config))
            if self.merge:
                decoder = model_config.decoder_of(config)
                plan = scaled_plan(self.merge, plan, decoder, has_tower=decoder is not config)
                settings["slices"] = [
                    [layers.start, layers.stop, *[scale] * (scale != 1)]
                    for layers, scale in plan.scaled_slices
                ]
        stored = config.get("loop_settings")
        if "slices" not in settings and isinstance(stored, dict) and "scale" in stored:
            settings.setdefault("scale", 1)  # or else an override would inherit the stored one
        return settings


def read_plan(given: str) -> GivenPlan:
    with _naming(given):
        content = _load(given)
        is_merge = isinstance(content, dict) and is_recipe(content)
        merge = read_self_merge(content) if is_merge else None
        settings = {"slices": merge.unscaled_slices} if merge else _settings_in(content)
        _check_for_any_model(settings)
        return GivenPlan(given, settings, merge)


@contextlib.contextmanager
def _naming(given: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        shown = given if 0 < len(given) <= 200 else short_repr(given)
        raise ValueError(f"--plan {shown}: {error}") from None


def _load(given: str) -> Any:
    path = os.path.expanduser(given)
    if os.path.exists(path):
        return load_file(Path(path))
    if given.lstrip().startswith("{"):
        return load_json(given)
    if _SHORT_FORM.match(given) and not given.lower().endswith((".json", ".yaml", ".yml")):
        return {"slices": short_form.read_slices(given)}
    raise ValueError(
        "there is no such file. Name a mergekit YAML or a JSON file, or write the plan like "
        f"{short_form.EXAMPLE}."
    )


def _settings_in(content: object) -> dict[str, Any]:
    if isinstance(content, dict) and "loop_settings" in content:
        return json_object("loop_settings", content["loop_settings"])
    if isinstance(content, dict) and not content.keys().isdisjoint(PLAN_KEYS):
        return content
    raise ValueError(
        'it holds no plan. Give it "loop_settings", like {"start": 12, "end": 18, '
        '"eval_count": 2}, or the slices and merge_method of a mergekit self-merge.'
    )


def _check_for_any_model(settings: dict[str, Any]) -> None:
    """`Plan.parse` finds the other faults, once the number of layers is known."""
    start, end, passes = map(settings.get, ("start", "end", "eval_count"))
    visits = 0
    if isinstance(start, int) and isinstance(end, int) and isinstance(passes, int):
        visits = start + (end - start) * passes
    slices = settings.get("slices")
    for each in slices if isinstance(slices, list) else ():
        if not (isinstance(each, list) and len(each) > 1 and all(map(is_integer, each[:2]))):
            continue
        start, end, scale = (*each, 1)[:3]
        if not 0 <= start < end:
            raise ValueError(
                f"the slice {start}:{end} holds no layers. Layers count from 0 and the end is "
                "excluded, so 12:13 is layer 12."
            )
        if isinstance(scale, int | float) and not 0 <= scale <= MAX_SCALE:
            raise ValueError(
                f"the slice {start}:{end} has a scale of {scale}. Set it to a number from 0 to "
                f"{MAX_SCALE}."
            )
        visits += end - start
    if visits > MAX_VISITS:
        raise ValueError(f"it is too long. Shorten it: a plan has at most {MAX_VISITS} visits.")
