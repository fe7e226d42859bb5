"""The sweep's part in each worker: it records a step of the engine, and scores plans on it."""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from vllm.forward_context import get_forward_context

from vllm_loop_plugin.base.contracts import BrokenContractError, agrees
from vllm_loop_plugin.loop.decoder import CannotLoopError
from vllm_loop_plugin.loop.obstacles import use_of_own_number
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.tools.sweep.repeats import Repeat
from vllm_loop_plugin.tools.sweep.replay import Replay, Step, scaled_layer
from vllm_loop_plugin.tools.sweep.sequences import Window

_LOGITS_AT_ONCE = 1 << 25  # bounds their memory
# A relative error. Nondeterministic kernels can flip a router's choice of experts, so it is loose;
# stale attention metadata would give about 1.
_REPLAY_TOLERANCE = 0.2


def prompt_of(window: Window) -> list[int]:
    """All but the last token, and at least two: a Mamba layer treats one as a decode step."""
    return window.tokens[: max(len(window.tokens) - 1, 2)]


class Scorer:
    def __init__(self, model: Any, model_config: Any) -> None:
        self._model, self._config = model, model_config
        self._steps: list[Step] = []

    def check(self, widest: list[Repeat]) -> None:
        """Refuses what the start of an engine with one of these plans would refuse."""
        layers = self._model.layer_list.layers
        for repeat in widest:
            plan = Plan.parse(repeat._asdict(), len(layers))
            if reason := use_of_own_number(layers, plan, self._config.dtype):
                raise CannotLoopError(reason)
            for index in range(repeat.start, repeat.end):
                scaled_layer(self._model, index, repeat.scale)

    def record(self) -> None:
        """Notes the engine's calls of the model, until `take_batch`."""
        forward = self._model.forward

        def recording(**inputs: Any) -> Tensor:
            self._steps.append(Step(inputs, get_forward_context(), forward(**inputs)))
            return self._steps[-1].hidden_states.clone()

        self._steps.clear()
        vars(self._model)["forward"] = recording

    def take_batch(self, windows: list[Window]) -> None:
        del vars(self._model)["forward"]
        if len(self._steps) != 1:
            raise ValueError(
                f"vLLM ran a batch of the text in {len(self._steps)} steps, and a sweep needs it "
                "in one. Raise --kv-cache-memory-bytes, or lower --max-num-seqs or --max-model-len."
            )
        (step,) = self._steps
        pairs = list(zip(windows, _first_rows(step, windows), strict=True))
        rows = [row + position - 1 for window, row in pairs for position in window.scored]
        targets = [window.tokens[position] for window in windows for position in window.scored]
        self._rows, self._targets = torch.tensor([rows, targets], device=step.hidden_states.device)
        self._replay = Replay(self._model, step)

        served = step.hidden_states[self._rows]
        if not served.isfinite().all():
            raise ValueError("The unlooped model's outputs overflow. Try --dtype bfloat16.")
        middle = self._model.plan.num_stored // 2
        replayed = self._replay.hidden_states(0, middle, 1, 1)[self._rows]
        if not agrees(replayed, served, _REPLAY_TOLERANCE):
            raise BrokenContractError("a step of the engine gives another result when run again")

    def losses(self, repeat: Repeat) -> list[float] | None:
        """Each scored token's negative log-probability. Only the first rank may have logits."""
        hidden = self._replay.hidden_states(*repeat)[self._rows]
        size = max(_LOGITS_AT_ONCE // self._config.get_vocab_size(), 1)
        losses = []
        for states, targets in zip(hidden.split(size), self._targets.split(size), strict=True):
            if (logits := self._model.compute_logits(states)) is not None:
                losses += _cross_entropies(logits, targets)
        return torch.cat(losses).tolist() if losses else None


def _cross_entropies(logits: Tensor, targets: Tensor) -> list[Tensor]:
    """A CPU takes a few rows at a time, so that their copies in FP32 stay in its cache."""
    rows = 4 if logits.is_cpu else len(logits)
    parts = zip(logits.split(rows), targets.split(rows), strict=True)
    return [cross_entropy(part.float(), right, reduction="none") for part, right in parts]


def _first_rows(step: Step, windows: list[Window]) -> list[int]:
    """Where each window starts in the step, whose requests the runner may have sorted."""
    total = sum(len(prompt_of(window)) for window in windows)
    tokens, positions = step.inputs["input_ids"], step.inputs["positions"]
    if tokens is None:
        raise ValueError("A sweep needs token ids as input. Remove --enable-prompt-embeds.")
    tokens, positions = tokens.tolist(), positions.flatten()[:total].tolist()
    rows = defaultdict(list)
    for start, end in pairwise([*(row for row, n in enumerate(positions) if n == 0), total]):
        rows[tuple(tokens[start:end])].append(start)
    try:
        return [rows[tuple(prompt_of(window))].pop() for window in windows]
    except IndexError:
        raise BrokenContractError("a step does not hold the prompts that were sent") from None


class SweepWorker:
    """vLLM adds this class to the bases of its worker."""

    @torch.inference_mode()
    def sweep(self: Any, method: str, *args: Any) -> tuple[Any, str | None]:
        """Calls the `Scorer`. A refusal is returned, since an exception would end the worker."""
        if not hasattr(self, "_scorer"):
            self._scorer = Scorer(self.get_model(), self.model_config)
        try:
            return getattr(self._scorer, method)(*args), None
        except ValueError as error:
            return None, str(error)
