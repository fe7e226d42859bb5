"""Compiles and launches `one_pass.cu`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, defines

Inputs = Sequence[Tensor | None]  # the tensors that `reference.route` takes
Settings = tuple[float, float, int]  # and its `norm_eps`, `pre_scale` and `iterations`

FEWEST_TOKENS = 2048  # below this, loading the router into every SM costs more than it saves
_WIDEST = 4096  # the largest hidden size whose router fits an SM


def fits(num_streams: int, hidden: int, dtype: torch.dtype) -> bool:
    return (num_streams, hidden % 256, dtype) == (2, 0, torch.bfloat16) and hidden <= _WIDEST


def _held(hidden: int, rows: int, card: Card) -> int:
    """How many `float4`s of the router a thread keeps in registers. The rest are in shared memory.

    On Blackwell, eight would spill, so it keeps as few as its shared memory allows.
    """
    room = card.shared_bytes // (2 * hidden) - 2
    return min(max(4 * rows - room, 4), 6) if card.has("fp4") else 8


def shared_bytes(hidden: int, rows: int, card: Card) -> int:
    return (4 * rows - _held(hidden, rows, card)) * 2 * hidden


def fits_card(hidden: int, rows: int, card: Card) -> bool:
    """The kernel's static variables take 3.5 bytes for each column."""
    return shared_bytes(hidden, rows, card) + 4 * hidden <= card.shared_bytes


def takes(inputs: Inputs, streams: Tensor) -> bool:
    """`inputs` are the tensors that `route` is given, and `streams` is its output."""
    tokens, num_streams, hidden = streams.shape
    return (
        tokens >= FEWEST_TOKENS
        and fits(num_streams, hidden, streams.dtype)
        and all(x is not None and x.data_ptr() % 16 == 0 for x in inputs)
    )


@functools.cache
def program(hidden: int, rows: int, iterations: int, card: Card) -> Program:
    source = "families/sensenova/kernels/routing/one_pass.cu"
    held = _held(hidden, rows, card)
    macros = defines(h=hidden, rows=rows, iterations=iterations, held=held, bf16=True)
    return Program(
        source, "route_one_pass", card, macros, hidden // 8, shared_bytes(hidden, rows, card)
    )


def route(inputs: Inputs, outputs: Sequence[Tensor], settings: Settings) -> None:
    (normed, _, logits), (norm_eps, pre_scale, iterations) = outputs, settings
    (tokens, hidden), card = normed.shape, card_of(normed.device)
    blocks = min(max(card.sms, -(-tokens // (hidden // 8))), tokens)
    kernel = program(hidden, logits.shape[1], iterations, card)
    kernel.launch(blocks, *inputs, *outputs, tokens, float(norm_eps), float(pre_scale))
