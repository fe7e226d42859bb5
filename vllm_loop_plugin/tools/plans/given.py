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

# Text that starts like this is a short form, right or wrong, unless a file has that name.
_SHORT_FORM = re.compile(r"[\s\[(-]*(\d+\s*([-:,@]|$)|:|$)")


@dataclass(frozen=True)
class GivenPlan:
    given: str  # as the user typed it
    settings: dict[str, Any]

    @property
    def model(self) -> str | None:
        """The model that a mergekit YAML names."""
        return None

    def loop_settings(self, config: dict[str, Any]) -> dict[str, Any]:
        """The plan for the model with this config.json. It takes no key from a stored plan."""
        from vllm_loop_plugin.tools.plans.model_config import count_layers, refuse_own_loop

        with _naming(self.given):
            settings = dict(self.settings)
            refuse_own_loop(config, settings)
            Plan.parse(settings, count_layers(config))
        stored = config.get("loop_settings")
        if "slices" not in settings and isinstance(stored, dict) and "scale" in stored:
            settings.setdefault("scale", 1)  # or else an override would inherit the stored one
        return settings


def read_plan(given: str) -> GivenPlan:
    with _naming(given):
        settings = _settings_in(_load(given))
        _check_for_any_model(settings)
        return GivenPlan(given, settings)


@contextlib.contextmanager
def _naming(given: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        shown = given if 0 < len(given) <= 200 else short_repr(given)
        raise ValueError(f"--plan {shown}: {error}") from None


def _load(given: str) -> object:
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
