"""What happens at the boundaries between a step's passes.

Boundary n follows pass n, and sees the *stream*: the tensors that one pass hands to the next, each
with a row for every token. Boundary 0 precedes the first pass, so that verification can skip the
passes that a draft has already run.

A boundary always runs in Python. torch.compile splits its graph there, and so does `graphs.py` with
each CUDA graph. A boundary launches kernels only if a request sets a depth, or a draft has run.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.utils.torch_utils import async_tensor_h2d, weak_ref_tensors

from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.kernels.runtime.ops import custom_op
from vllm_loop_plugin.loop.depth.graphs import SplitGraph

BOUNDARY_OP = "vllm_loop_plugin::pass_boundary"


class Drafted(NamedTuple):
    """The first passes of a step, which a draft has already run."""

    passes: int
    stream: Sequence[Tensor]  # after them, each as [tokens, values]


class Step(NamedTuple):
    tokens: int  # with the padding
    shallowest: int
    deepest: int
    drafted: Drafted | None = None
    needs_output: bool = True  # if not, the step ends with its deepest pass


class PassControl:
    """One worker's state. While it is off, a model that calls it runs all its passes."""

    current: "PassControl"  # of the model whose step has begun

    def __init__(self, passes: int, *, is_on: bool, has_draft: bool = False) -> None:
        self.passes, self.is_on, self.has_draft = passes, is_on, has_draft
        self.is_skipping = False  # whether the work up to the next boundary is not needed
        self.is_first_step = True
        self.step = Step(0, passes, passes)
        # Each token's stream after its last pass so far, as [tokens, values].
        self.kept: list[Tensor] = []
        self._uniform_depth: int | None = passes
        # The step's attention metadata and slot mapping, set aside while passes are skipped.
        self._attention: tuple[Any, Any] | None = None
        self._reached: list[int] = []

    def allocate(self, most_tokens: int, device: torch.device) -> None:
        self.token_depths = torch.full((most_tokens, 1), self.passes, device=device)

    def begin(
        self,
        tokens: int,
        depths: np.ndarray | None = None,
        lengths: np.ndarray | int = 1,
        *,
        drafted: Drafted | None = None,
        needs_output: bool = True,
    ) -> None:
        """Call it before each forward pass or replay. `depths` and `lengths` are per request."""
        shallowest = deepest = self.passes
        if depths is not None:
            shallowest, deepest = int(depths.min()), int(depths.max())
        if depths is not None and shallowest < deepest:
            each = np.repeat(depths, lengths)
            async_tensor_h2d(each, out=self.token_depths[: len(each), 0])
            self._uniform_depth = None
        elif self._uniform_depth != deepest:
            self.token_depths.fill_(deepest)
            self._uniform_depth = deepest
        if self.is_first_step:  # it proves the plan and sizes the memory, so it does the most work
            shallowest, deepest = 1, self.passes
        self.step = Step(tokens, shallowest, deepest, drafted, needs_output)
        self.is_skipping, self._attention, self.kept = False, None, []
        PassControl.current = self

    @property
    def skips_passes(self) -> bool:
        return self.step.deepest < self.passes or self.step.drafted is not None

    def boundary(self, stream: list[Tensor], passes_done: int) -> None:
        """It may overwrite `stream`."""
        if self.is_on and (passes_done or self.has_draft):
            pass_boundary(stream, passes_done)

    def reach(self, stream: list[Tensor], passes_done: int) -> None:
        if SplitGraph.is_capturing():
            # A strong reference would keep the graphs from sharing their memory.
            SplitGraph.split(functools.partial(self._cross, weak_ref_tensors(stream), passes_done))
            return
        if self.is_first_step:
            self._check(stream, passes_done)
        self._cross(stream, passes_done)

    def _cross(self, stream: list[Tensor], done: int) -> None:
        """The work of the boundary after `done` passes.

        A draft's saved stream enters at the draft's depth. From the shallowest depth to the
        deepest, it keeps each token's stream. After the model's last pass it restores them, for the
        layers that follow the loop. Then it decides whether the work up to the next boundary runs.
        """
        step = self.step
        start = step.drafted.passes if step.drafted else 0
        if step.shallowest == self.passes and not start:
            return
        if step.drafted and done == start:
            _overwrite(stream, step.drafted.stream)
        # A draft of more passes than a request's depth stopped at that depth.
        first, last = max(step.shallowest, start), max(step.deepest, start)
        if first < self.passes and first <= done <= last:
            self._keep(stream, done, is_first=done == first)
        if first < self.passes == done and step.needs_output:
            _overwrite(stream, self.kept)
        is_after_last = done >= last and (done < self.passes or not step.needs_output)
        self._skip(done < start or is_after_last)

    def _keep(self, stream: list[Tensor], done: int, *, is_first: bool) -> None:
        """Tokens that are done still run with the others, but write only to their own caches."""
        rows = [tensor.reshape(self.step.tokens, -1) for tensor in stream]
        if is_first:
            self.kept = [each.clone() for each in rows]
            return
        has_run = self.token_depths[: self.step.tokens] >= done
        for new, kept in zip(rows, self.kept, strict=True):
            torch.where(has_run, new, kept, out=kept)

    def _skip(self, is_skipping: bool) -> None:
        """A compiled model still calls a skipped pass's attention, so this hides its metadata."""
        if is_skipping != self.is_skipping and is_forward_context_available():
            context = get_forward_context()
            own = context.attn_metadata, context.slot_mapping
            context.attn_metadata, context.slot_mapping = self._attention or (None, {})
            self._attention = own if is_skipping else None
        self.is_skipping = is_skipping

    def _check(self, stream: list[Tensor], done: int) -> None:
        if not all(self.step.tokens in tensor.shape[:2] for tensor in stream):
            raise BrokenContractError("its layers hand on a tensor without a row for each token")
        if done:
            self._reached.append(done)

    def end_first_step(self) -> None:
        if self._reached != list(range(1, self.passes + 1)):
            raise BrokenContractError(f"a step of {self.passes} passes ended {self._reached}")
        self.is_first_step, self.kept = False, []


def _overwrite(stream: list[Tensor], rows: Sequence[Tensor]) -> None:
    for tensor, values in zip(stream, rows, strict=True):
        tensor.copy_(values.view(tensor.shape))


@custom_op(lambda stream, passes_done: None, mutates=("stream",))
def pass_boundary(stream: list[Tensor], passes_done: int) -> None:
    PassControl.current.reach(stream, passes_done)
