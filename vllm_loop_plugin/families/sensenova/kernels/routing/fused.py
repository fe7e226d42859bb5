"""`route` and `collapse` on a GPU, as `torch.library` ops. See `reference` for the arguments."""

from collections.abc import Sequence
from typing import Any

import triton
from torch import Tensor

from vllm_loop_plugin.families.sensenova.kernels.routing import one_pass, triton_kernels
from vllm_loop_plugin.families.sensenova.kernels.routing.one_pass import Inputs, Settings
from vllm_loop_plugin.kernels.runtime.ops import custom_op, pdl_options

# Up to this many (token, router row) pairs, reading the router once per token is cheaper
# than a second launch.
FEW_TOKEN_ROWS = 1280
TILE: dict[str, int] = {"BLOCK_T": 32, "BLOCK_H": 32, "num_warps": 2, "num_stages": 4}
SLABS = 16  # parts into which `merge_and_project` cuts a token's columns

_compiled: set[tuple[Any, ...]] = set()


def _launch_options(like: Tensor) -> dict[str, Any]:
    return pdl_options(like.device) | {"enable_fp_fusion": False}


def _route_outputs(
    update: Tensor, residual: Tensor | None, logits: Tensor | None, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, hidden = update.shape
    return (
        update.new_empty(tokens, hidden),
        update.new_empty(tokens, weight.shape[1] // hidden, hidden),
        weight.new_empty(tokens, weight.shape[0]),
    )


@custom_op(fake=_route_outputs)
def route(
    update: Tensor,
    residual: Tensor | None,
    logits: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    pre_scale: float,
    iterations: int,
    batch_invariant: bool = False,
    may_take_one_pass: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """With `batch_invariant`, a token's result does not depend on how many others there are."""
    outputs = _route_outputs(update, residual, logits, weight)
    operands = [x if x is None else x.contiguous() for x in (update, residual, logits)]
    router, settings = (weight, bias, norm_weight), (norm_eps, pre_scale, iterations)
    variant = (residual is None, logits is None, weight.shape, update.dtype, update.device)
    if (variant, settings) not in _compiled:  # vLLM's warm-up may skip a range of tokens
        first = [x if x is None else x[:1] for x in operands]
        for launch in (_route_few, _route_tiled):
            launch((*first, *router), [x[:1] for x in outputs], settings)
        _compiled.add((variant, settings))

    inputs = (*operands, *router)
    if len(update) * len(weight) <= FEW_TOKEN_ROWS and not batch_invariant:
        _route_few(inputs, outputs, settings)
    elif may_take_one_pass and one_pass.takes(inputs, outputs[1]) and not batch_invariant:
        one_pass.route(inputs, outputs, settings)
    else:
        _route_tiled(inputs, outputs, settings)
    return outputs


def _sizes(outputs: Sequence[Tensor]) -> dict[str, Any]:
    _, streams, logits = outputs
    sizes = {"S": streams.shape[1], "H": streams.shape[2], "ROWS": logits.shape[1]}
    return sizes | _launch_options(streams)


def _route_few(inputs: Inputs, outputs: Sequence[Tensor], settings: Settings) -> None:
    sizes = _sizes(outputs)
    triton_kernels.route_few[len(outputs[0]), sizes["ROWS"] // sizes["S"]](
        *inputs, *outputs, *settings,
        BLOCK_H=triton.next_power_of_2(sizes["H"]), num_warps=8, **sizes,
    )  # fmt: skip


def _route_tiled(inputs: Inputs, outputs: Sequence[Tensor], settings: Settings) -> None:
    norm_eps, pre_scale, iterations = settings
    *operands, weight, bias, norm_weight = inputs
    (normed, streams, logits), sizes = outputs, _sizes(outputs)
    (tokens, rows), block_h = logits.shape, triton.next_power_of_2(sizes["H"])
    slab = max(block_h // SLABS, TILE["BLOCK_H"])
    slabs, padded_rows = triton.cdiv(block_h, slab), triton.next_power_of_2(rows)
    partials = logits.new_empty(tokens, slabs, rows + 1)
    triton_kernels.merge_and_project[triton.cdiv(tokens, TILE["BLOCK_T"]), slabs](
        *operands, weight, streams, partials, tokens, iterations,
        PADDED_ROWS=padded_rows, SLAB=slab, **TILE, **sizes,
    )  # fmt: skip
    triton_kernels.read_and_norm[(tokens,)](
        streams, partials, bias, norm_weight, normed, logits, norm_eps, pre_scale,
        PADDED_ROWS=padded_rows, SLABS=slabs, BLOCK_H=block_h, num_warps=4, **sizes,
    )  # fmt: skip


@custom_op(fake=lambda update, *_: update.new_empty(update.shape))
def collapse(update: Tensor, streams: Tensor, logits: Tensor, iterations: int) -> Tensor:
    tokens, num_streams, hidden = streams.shape
    averaged = update.new_empty(update.shape)
    triton_kernels.merge_and_average[(tokens,)](
        update.contiguous(), streams.contiguous(), logits.contiguous(), averaged, iterations,
        S=num_streams, H=hidden, ROWS=logits.shape[1], BLOCK_H=triton.next_power_of_2(hidden),
        num_warps=8, **_launch_options(update),
    )  # fmt: skip
    return averaged
