"""Turns mergekit's scales, which multiply tensors, into a plan's, which multiply residual updates.

The two agree where one factor covers every output projection of a layer and no other tensor, and
those projections' outputs are what the layer adds. Anything else is refused.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from vllm_loop_plugin.base.validation import short_repr
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.plans.mergekit.recipe import Piece, SelfMerge
from vllm_loop_plugin.tools.plans.mergekit.schema import Rule
from vllm_loop_plugin.tools.plans.mergekit.tensors import LLAMA, Layout, layout_of, tensors_of


def scaled_plan(merge: SelfMerge, plan: Plan, decoder: dict[str, Any], has_tower: bool) -> Plan:
    """`plan` is the merge without its scales, and `decoder` the language model's config."""
    if not any(_has_scale(piece.rules) for piece in merge.pieces):
        return plan
    layout = layout_of(decoder)
    kinds = dict(enumerate(decoder.get("layer_types") or ()))
    scaled = plan.with_slices(
        each for piece in merge.pieces for each in _slices(piece, layout or LLAMA, kinds)
    )
    if layout is None:
        model_type = short_repr(decoder.get("model_type"))
        fault = f"it scales tensors, and the plugin does not know those of the type {model_type}"
    elif has_tower and _has_scale(merge.global_rules):
        fault = "its top-level scale may also reach the model's vision or audio tower"
    elif not (fault := next(_differences(merge.pieces, layout, kinds), "")):
        return scaled
    raise ValueError(
        f"{fault}. A plan's scale multiplies all that a layer adds to the residual, so it may "
        f"give another model than mergekit. To use it all the same, pass --plan {scaled.short_form}"
    )


def _has_scale(rules: list[Rule]) -> bool:
    return any(value != 1 for rule in rules for value in rule.value)


def _factors(rules: list[Rule], tensors: list[str], place: float) -> dict[str, float]:
    return {
        tensor: next((rule.at(place) for rule in rules if rule.matches(tensor)), 1)
        for tensor in tensors
    }


def _places(layers: range) -> Iterator[tuple[int, float]]:
    """Each layer's place in a gradient. As in mergekit, a lone layer takes the last value."""
    for index, layer in enumerate(layers):
        yield layer, index / (len(layers) - 1) if len(layers) > 1 else 1


def _slices(piece: Piece, layout: Layout, kinds: dict[int, str]) -> Iterator[tuple[range, float]]:
    """Splits a slice where its scale changes. A layer's is that of its first scaled output."""
    scales = []
    for layer, place in _places(piece.layers):
        factors = _factors(piece.rules, layout.output_tensors(kinds.get(layer)), place)
        scales.append((layer, next((each for each in factors.values() if each != 1), 1)))
    for scale, run in groupby(scales, key=itemgetter(1)):
        layers = [layer for layer, _ in run]
        yield range(layers[0], layers[-1] + 1), scale


def _differences(pieces: list[Piece], layout: Layout, kinds: dict[int, str]) -> Iterator[str]:
    """Says where mergekit's model would differ from the plan's."""
    before, after = tensors_of(layout.before), tensors_of(layout.after)
    known = [*before, *after, *layout.output_tensors(), *layout.other_tensors()]
    for index, piece in enumerate(pieces):
        for fault in _in_layers(piece, layout, kinds):
            yield f"slices[{index}] {fault}"
        for rule in piece.rules:
            if not any(map(rule.matches, known)):
                outputs = ", ".join(layout.outputs)
                yield (
                    f"the filter {short_repr(rule.filter)} picks no kind of tensor of this "
                    f"model, whose output projections are {outputs}"
                )
    # mergekit takes the embedding from the first slice, and the LM head from the last.
    for index, tensors, place in ((0, before, 0), (len(pieces) - 1, after, 1)):
        for tensor, factor in _factors(pieces[index].rules, tensors, place).items():
            if factor != 1:
                yield f"slices[{index}] scales {tensor} by {factor:g}"


def _in_layers(piece: Piece, layout: Layout, kinds: dict[int, str]) -> Iterator[str]:
    for layer, place in _places(piece.layers):
        outputs = _factors(piece.rules, layout.output_tensors(kinds.get(layer)), place)
        if not any(outputs.values()):
            continue  # the layer adds nothing, whatever its other tensors are
        others = _factors(piece.rules, layout.other_tensors(kinds.get(layer)), place)
        (first, scale), *rest = outputs.items()
        for tensor, factor in others.items():
            if factor != 1:
                yield f"scales {tensor} by {factor:g}, and that is no output projection"
        if layout.has_norms_after and set(outputs.values()) - {0, 1}:
            yield f"scales {' and '.join(layout.outputs)}, but in this model a norm undoes that"
        for tensor, factor in rest:
            if factor != scale:
                yield f"scales {first} by {scale:g}, but {tensor} by {factor:g}"
