"""Puts the boundaries into a decoder that the plugin did not write, by way of its layers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_loop_plugin.base.compat import Mixin
from vllm_loop_plugin.loop.depth.control import PassControl, pass_boundary
from vllm_loop_plugin.loop.plan import Plan


def _stream_of(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


class _Outputs:
    """What a skipped layer returns when the model runs in Python: the last layer's output."""

    latest: Any = None
    _form: Any = None  # the first step's output on the meta device, and its number of tokens

    def note_form(self, output: Any, tokens: int) -> None:
        self._form = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), output), tokens

    def make_blank(self, tokens: int, device: torch.device) -> None:
        """For a step that starts by skipping. A boundary fills it."""
        form, many = self._form

        def blank(like: Tensor) -> Tensor:
            shape = list(like.shape)
            shape[shape.index(many)] = tokens
            return torch.empty(shape, dtype=like.dtype, device=device)

        self.latest = tree_map_only(Tensor, blank, form)


class _Skippable(Mixin):
    """A mixin for each entry of the decoder's list of layers, which lets a step skip it."""

    _outputs: _Outputs
    _has_boundary_before = False
    _ends_pass = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_boundary_before:
            inputs = [x for x in _stream_of((args, kwargs)) if x.is_floating_point()]
            pass_boundary(inputs[:1], 0)
        if torch.compiler.is_compiling():
            output = super().__call__(*args, **kwargs)
        else:
            output = self._run_or_skip(*args, **kwargs)
        if self._ends_pass:
            pass_boundary(_stream_of(output), self._ends_pass)
        return output

    def _run_or_skip(self, *args: Any, **kwargs: Any) -> Any:
        control, outputs = PassControl.current, self._outputs
        if control.is_skipping:
            if self._has_boundary_before:
                outputs.make_blank(control.step.tokens, control.token_depths.device)
            return outputs.latest
        output = super().__call__(*args, **kwargs)
        if self._ends_pass and control.is_first_step:
            outputs.note_form(output, control.step.tokens)
        outputs.latest = output if self._ends_pass and control.skips_passes else None
        return output


@functools.cache
def _skippable(step_class: type) -> type:
    return type(step_class.__name__, (_Skippable, step_class), {"__module__": __name__})


def add_boundaries(steps: Sequence[Any], plan: Plan, *, has_draft: bool) -> None:
    """`steps` are the modules of the plan's steps."""
    outputs, ends = _Outputs(), plan.pass_ends
    for index, step in enumerate(steps):
        step.__class__ = _skippable(step.__class__)
        vars(step).update(
            _outputs=outputs,
            _has_boundary_before=has_draft and index == 0,
            _ends_pass=ends.get(index, 0),
        )
