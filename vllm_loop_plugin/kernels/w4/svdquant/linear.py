"""The product with a packed weight, as one `torch.library` op that picks a kernel by tokens."""

import functools
from bisect import bisect_left
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_loop_plugin.kernels.runtime.ops import custom_op
from vllm_loop_plugin.kernels.w4.svdquant import few_tokens, many_tokens, via_cublas
from vllm_loop_plugin.kernels.w4.svdquant.cuda_source import Card, Program, card_of, load_all
from vllm_loop_plugin.kernels.w4.svdquant.layout import (
    Codes,
    Layer,
    Packed,
    describe,
    layer_of,
    pack,
)
from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight

# A call takes the plan for the first of these that holds its tokens, or else for the last.
SIZES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_INVARIANT_SIZE = 256


def choose_kernel(layer: Layer, card: Card, size: int, batch_invariant: bool) -> ModuleType:
    if batch_invariant:  # cuBLAS adds in an order that depends on the tokens
        return many_tokens if card.is_hopper else few_tokens
    if size <= (32 if card.is_hopper else 128):
        return few_tokens
    is_thin = layer.n <= 128 and size > 64 and not layer.rounds  # `prepare` would take longest
    return many_tokens if card.is_hopper and size <= 1024 and not is_thin else via_cublas


def programs_for(layer: Layer, card: Card, batch_invariant: bool) -> set[Program]:
    sizes = [_INVARIANT_SIZE] if batch_invariant else SIZES
    plans = (choose_kernel(layer, card, s, batch_invariant).plan(layer, card, s) for s in sizes)
    return {program for plan in plans for program in plan.programs}


def compile_kernels(layer: Layer, device: torch.device, batch_invariant: bool) -> None:
    """So that none is compiled while serving. Raises RuntimeError if they cannot run here."""
    load_all(programs_for(layer, card_of(device), batch_invariant))
    if layer.codes is not Codes.FP4 and not keeps_subnormals(layer.dtype, device):
        raise RuntimeError("this GPU's tensor cores do not keep subnormal numbers")


@functools.cache
def keeps_subnormals(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the few-token kernel reads every integer code back; see `few_tokens.cuh`."""
    codes = (torch.arange(64, device=device) % 16 - 8).to(torch.int8).expand(64, -1)
    weight = Weight(codes, torch.ones(64, 1, dtype=dtype, device=device))
    plan = few_tokens.plan(layer_of(weight, dtype, rounds=False), card_of(device), SIZES[0])
    identity = torch.eye(64, dtype=dtype, device=device)
    return few_tokens.multiply(identity, pack(weight, dtype), None, plan).T.equal(codes.to(dtype))


def _output(x: Tensor, n: int, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], n)


@custom_op(fake=_output)
def svdquant_linear(
    x: Tensor,
    n: int,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor | None,
    smoothing: Tensor | None,
    reciprocals: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
    mailbox: Tensor | None,
    bias: Tensor | None,
    rounds: bool,
    is_unsigned: bool,
    batch_invariant: bool,
    spreads: bool = False,
) -> Tensor:
    """[..., K] -> [..., N]. The tensors between `n` and `bias` are a `Packed`.

    Only inputs that it `rounds` to 4 bits can be shifted; otherwise put the shift in the bias.
    """
    weight = Packed(codes, scales, factors, smoothing, reciprocals, down, up, mailbox)
    layer = describe(weight, n, x.dtype, rounds, is_unsigned)._replace(spreads=spreads)
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) == 0:
        return _output(x, n)
    if rows.shape[1] < layer.k:
        rows = pad(rows, (0, layer.k - rows.shape[1]))
    if not rows.is_contiguous() or rows.data_ptr() % 16:
        rows = rows.clone(memory_format=torch.contiguous_format)
    card, size = card_of(x.device), SIZES[bisect_left(SIZES, min(len(rows), SIZES[-1]))]
    size = _INVARIANT_SIZE if batch_invariant else size
    kernel = choose_kernel(layer, card, size, batch_invariant)
    return kernel.multiply(rows, weight, bias, kernel.plan(layer, card, size)).view(
        *x.shape[:-1], n
    )
