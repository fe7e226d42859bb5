"""Checks that a mergekit YAML only stacks the layers of one model, and lists its slices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_loop_plugin.base.validation import invalid, short_repr, validate
from vllm_loop_plugin.tools.plans.mergekit.schema import Module, Recipe, Rule

_DECODERS = ("default", "text_decoder")  # mergekit's names for the module that holds the layers


class Piece(NamedTuple):
    """One slice. A tensor takes its scale from the first of the `rules` that matches it."""

    layers: range
    rules: list[Rule]


@dataclass(frozen=True)
class SelfMerge:
    model: str
    pieces: list[Piece]
    global_rules: list[Rule]  # these also reach a vision tower

    @property
    def unscaled_slices(self) -> list[list[int]]:
        return [[layers.start, layers.stop] for layers, _ in self.pieces if layers]


def is_recipe(content: dict[str, Any]) -> bool:
    slices = content.get("slices")
    has_sources = isinstance(slices, list) and any(isinstance(each, dict) for each in slices)
    return "loop_settings" not in content and (has_sources or "merge_method" in content)


def read_self_merge(content: dict[str, Any]) -> SelfMerge:
    if (method := content.get("merge_method")) != "passthrough":
        raise ValueError(
            f"merge_method is {'missing' if method is None else short_repr(method)}. Only "
            "'passthrough' makes a plan, since the other methods compute new weights. Set it to "
            "that, or run mergekit and name its result as the model."
        )
    recipe: Recipe = validate(Recipe, "YAML", content)
    model, decoder = _only_model(recipe), _decoder(recipe)
    if recipe.tokenizer and recipe.tokenizer.tokens:
        remedy = "A plan cannot change the embedding. Remove it, or run mergekit."
        raise invalid("tokenizer.tokens", recipe.tokenizer.tokens, remedy)
    shared = recipe.rules if decoder is recipe else decoder.rules + recipe.rules
    pieces = []
    for index, each in enumerate(decoder.slices or ()):
        if len(each.sources) > 1:
            raise ValueError(
                f"slices[{index}] has {len(each.sources)} sources, and a passthrough merge takes "
                "one. Start each slice with its own `- sources:`."
            )
        (source,) = each.sources
        start, end = source.layer_range
        if not 0 <= start <= end:
            remedy = "Set it to [start, end], with 0 <= start < end."
            raise invalid(f"slices[{index}].sources[0].layer_range", [start, end], remedy)
        pieces.append(Piece(range(start, end), source.rules + each.rules + shared))
    if not any(layers for layers, _ in pieces):
        raise ValueError("it has no slices of layers. Give each slice a source with a layer_range.")
    return SelfMerge(model, pieces, recipe.rules)


def _only_model(recipe: Recipe) -> str:
    named: list[str | None] = []
    for module in (recipe, *(recipe.modules or {}).values()):
        named += (whole.model for whole in module.models or ())
        for each in module.slices or ():
            named += (*(source.model for source in each.sources), each.base_model)
    tokenizers = (recipe.tokenizer_source, recipe.tokenizer.source if recipe.tokenizer else None)
    sources = (name for name in tokenizers if name and name not in ("union", "base"))
    named += (recipe.base_model, *(name.removeprefix("model:") for name in sources))
    models = list(dict.fromkeys(name.rstrip("/") for name in named if name))
    if len(models) > 1:
        raise ValueError(
            f"it merges different models: {', '.join(models[:8])}. A plan repeats the layers of "
            "one model. Name the same one throughout, or run mergekit."
        )
    model = "".join(models)
    if "+" in model:
        base, _, adapter = model.partition("+")
        raise ValueError(
            f"it merges the LoRA adapter {adapter} into {base}, which a plan cannot. Remove the "
            "adapter from the YAML, and serve it with --lora-modules."
        )
    return model


def _decoder(recipe: Recipe) -> Module:
    """Any other module, such as a vision tower, must be taken as it is."""
    modules = dict(recipe.modules or {})
    if sum(map(bool, (modules, recipe.slices, recipe.models))) > 1:
        raise ValueError("it has more than one of slices, models and modules. Keep one of them.")
    decoder = next((modules.pop(name) for name in _DECODERS if name in modules), recipe)
    for name, module in modules.items():
        if module.slices or module.rules or any(whole.rules for whole in module.models or ()):
            raise ValueError(
                f"it slices or scales the module {short_repr(name)}. A plan changes only the "
                f"decoder, which is {' or '.join(_DECODERS)}. Remove that module."
            )
    return decoder
