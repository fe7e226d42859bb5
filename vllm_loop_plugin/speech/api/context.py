"""Reads a request's `context`: the user's turns, as Thinker outputs or as ready embeddings."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import safetensors.torch
import torch

from vllm_loop_plugin.base.validation import short_repr
from vllm_loop_plugin.speech.api.request import BadRequest
from vllm_loop_plugin.speech.config import SpeechConfig
from vllm_loop_plugin.speech.utterance import NO_TOKEN

# Larger values could overflow FP16, and NaNs in a KV cache block would reach the next request.
_MAX_VALUE = 60_000


@dataclass(frozen=True)
class Context:
    text_ids: list[int]  # NO_TOKEN at the prompt positions that `given` fills
    given: torch.Tensor | None = None  # FP32 hidden states, or embeddings if `is_projected`
    is_projected: bool = False
    positions: torch.Tensor | None = None  # [3, rows]


def read_context(given: object, speech: SpeechConfig, hidden_size: int, max_rows: int) -> Context:
    """`given` maps names to tensors, or is a safetensors file in base64."""
    tensors = _Tensors(given, max_rows)
    if "rows" in tensors:
        tensors.allow_only("rows", "positions")
        rows = tensors.values("rows", None, hidden_size)
        return Context([NO_TOKEN] * len(rows), rows, True, tensors.positions(len(rows)))

    tensors.allow_only("token_ids", "hidden_states", "mask", "positions")
    ids = tensors.integers("token_ids", speech.text_vocab_size, None)
    states = tensors.values("hidden_states", len(ids), speech.thinker_hidden_size)
    if "mask" in tensors:
        is_media = tensors.integers("mask", 2, len(ids)).bool()
    else:
        is_media = torch.isin(ids, torch.tensor([*speech.media_tokens.values()]))
    positions, turns = tensors.positions(len(ids)), _user_turns(ids.tolist(), speech)
    kept = torch.cat([torch.arange(turn.start, turn.stop) for turn in turns])
    for kind in ("image", "video"):
        if positions is None and speech.media_tokens[kind] in ids[kept]:
            _refuse(f"positions is missing, which the {kind} needs. Add the Thinker's position ids")
    return Context(
        text_ids=ids.masked_fill(is_media, NO_TOKEN)[kept].tolist(),
        given=states[kept[is_media[kept]]],
        positions=None if positions is None else _without_gaps(positions, turns),
    )


def _without_gaps(positions: torch.Tensor, turns: list[slice]) -> torch.Tensor:
    """Renumbers the M-RoPE positions of `turns`, closing the gaps that dropped turns leave."""
    moved, start = [], 0
    for turn in turns:
        moved.append(positions[:, turn] - positions[:, turn].min() + start)
        start = int(moved[-1].max()) + 1
    return torch.cat(moved, 1)


def _user_turns(ids: list[int], speech: SpeechConfig) -> list[slice]:
    opening = [speech.text_tokens["im_start"], speech.text_tokens["user"]]
    starts = [index for index, token in enumerate(ids) if token == opening[0]]
    turns = map(slice, starts, [*starts[1:], len(ids)])
    user_turns = [turn for turn in turns if ids[turn.start : turn.start + 2] == opening]
    if not user_turns:
        _refuse("token_ids has no user turn. Give the Thinker's prompt, with its chat template")
    return user_turns


def _refuse(problem: str) -> NoReturn:
    raise BadRequest(f"context: {problem}.", "context")


class _Tensors:
    def __init__(self, given: object, max_rows: int) -> None:
        if isinstance(given, str):
            try:
                unwrapped = "".join(given.split())  # the `base64` command wraps its output
                given = safetensors.torch.load(base64.b64decode(unwrapped, validate=True))
            except Exception as error:  # safetensors raises several unrelated classes
                _refuse(f"this is not a safetensors file in base64 ({error!s:.100})")
        if not isinstance(given, Mapping):
            _refuse(f"{short_repr(given)} holds no tensors. Send a safetensors file in base64")
        self._given, self._max_rows = given, max_rows

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def allow_only(self, *names: str) -> None:
        for name in self._given:
            if name not in names:
                _refuse(
                    f"{short_repr(name)} cannot be used with {names[0]}. Give {', '.join(names)}"
                )

    def values(self, name: str, *shape: int | None) -> torch.Tensor:
        values = self._shaped(name, shape).float()
        if not values.abs().max() <= _MAX_VALUE:
            _refuse(f"{name} has a value that is NaN or beyond ±{_MAX_VALUE}")
        return values

    def integers(self, name: str, limit: int, *shape: int | None) -> torch.Tensor:
        values = self._shaped(name, shape).double()
        if not ((values >= 0) & (values < limit) & (values == values.round())).all():
            _refuse(f"{name} must hold whole numbers from 0 to {limit - 1}")
        return values.long()

    def positions(self, rows: int) -> torch.Tensor | None:
        return self.integers("positions", self._max_rows, 3, rows) if "positions" in self else None

    def _shaped(self, name: str, shape: tuple[int | None, ...]) -> torch.Tensor:
        """None in `shape` stands for any number of rows."""
        if name not in self:
            _refuse(f"{name} is missing. Give token_ids and hidden_states, or rows")
        try:
            tensor = torch.as_tensor(self._given[name]).detach().cpu()
        except (TypeError, ValueError, RuntimeError, OverflowError):
            _refuse(f"{name} is {short_repr(self._given[name])}, which is not a tensor")
        fits = tensor.dim() == len(shape) and all(
            1 <= size <= self._max_rows if wanted is None else size == wanted
            for size, wanted in zip(tensor.shape, shape, strict=True)
        )
        if not fits or tensor.is_complex():
            sizes = (f"1 to {self._max_rows}" if size is None else str(size) for size in shape)
            _refuse(
                f"{name} has shape {list(tensor.shape)}, but must be real with shape "
                f"[{', '.join(sizes)}]"
            )
        return tensor
