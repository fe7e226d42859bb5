"""The GEMM with a packed weight: one `torch.library` op that picks a kernel by token count."""

import functools
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_loop_plugin.kernels.fusion import GATED
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.ops import aligned, custom_op
from vllm_loop_plugin.kernels.runtime.program import Program, load
from vllm_loop_plugin.kernels.w4.svdquant import few_tokens, layout, many_tokens, via_cublas
from vllm_loop_plugin.kernels.w4.svdquant.layout import Codes, LayerSpec, Packed
from vllm_loop_plugin.kernels.w4.svdquant.prepare import KernelPlan
from vllm_loop_plugin.kernels.w4.svdquant.reference import Weight

# A call uses the plan for the smallest of these sizes that holds its tokens, or else the largest.
SIZES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_INVARIANT_SIZE = 256


def choose_kernel(layer: LayerSpec, card: Card, size: int, *, batch_invariant: bool) -> ModuleType:
    if batch_invariant:  # cuBLAS adds in an order that depends on the number of tokens
        return many_tokens if card.has("wgmma") else few_tokens
    if size <= (32 if card.has("wgmma") else 128):
        return few_tokens
    is_thin = layer.n <= 128 and size > 64 and not layer.rounds  # `prepare` would take longest
    return many_tokens if card.has("wgmma") and size <= 1024 and not is_thin else via_cublas


def programs_for(layer: LayerSpec, card: Card, *, batch_invariant: bool = False) -> set[Program]:
    plans = (
        choose_kernel(layer, card, size, batch_invariant=batch_invariant).plan(layer, card, size)
        for size in ([_INVARIANT_SIZE] if batch_invariant else SIZES)
    )
    return {program for plan in plans for program in plan.programs()}


def compile_kernels(layer: LayerSpec, device: torch.device, *, batch_invariant: bool) -> None:
    """Compiles all of a layer's kernels at startup. Raises RuntimeError if they cannot run here."""
    card = card_of(device)
    load(programs_for(layer, card, batch_invariant=batch_invariant))
    if layer.codes is not Codes.FP4 and not keeps_subnormals(layer.dtype, device):
        raise RuntimeError("this GPU's tensor cores do not keep subnormal numbers")


@functools.cache
def keeps_subnormals(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the few-token kernel reads every integer code back; see `decoders/integer.cuh`."""
    codes = (torch.arange(64, device=device) % 16 - 8).to(torch.int8).expand(64, -1)
    weight = Weight(codes, torch.ones(64, 1, dtype=dtype, device=device))
    card = card_of(device)
    plan = few_tokens.plan(layout.spec_of(weight, dtype), card, SIZES[0])
    identity, packed = torch.eye(64, dtype=dtype, device=device), layout.pack(weight, dtype)
    return few_tokens.multiply(identity, packed, None, plan).T.equal(codes.to(dtype))


def _output(x: Tensor, n: int, *_: object, **__: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], n)


@custom_op(fake=_output)
def svdquant_linear(
    x: Tensor,
    n: int,
    codes: Tensor,
    scales: Tensor,
    factors: Tensor | None = None,
    smoothing: Tensor | None = None,
    reciprocals: Tensor | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    mailbox: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    rounds: bool = False,
    is_unsigned: bool = False,
    batch_invariant: bool = False,
    one_block_per_sm: bool = False,
) -> Tensor:
    """[..., K] -> [..., N]. The tensors between `n` and `bias` are a `Packed`.

    `is_unsigned` shifts the inputs only if it `rounds` them. Otherwise, put the shift in the bias.
    """
    weight = Packed(codes, scales, factors, smoothing, reciprocals, down, up, mailbox)
    options = {"rounds": rounds, "is_unsigned": is_unsigned, "one_block_per_sm": one_block_per_sm}
    layer = layout.spec_of_packed(weight, n, x.dtype, **options)
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) == 0:
        return _output(x, n)
    if rows.shape[1] < layer.k:
        rows = pad(rows, (0, layer.k - rows.shape[1]))
    size = next((most for most in SIZES if most >= len(rows)), SIZES[-1])
    size = _INVARIANT_SIZE if batch_invariant else size
    card = card_of(x.device)
    kernel = choose_kernel(layer, card, size, batch_invariant=batch_invariant)
    y = kernel.multiply(aligned(rows), weight, bias, kernel.plan(layer, card, size))
    return y.view(*x.shape[:-1], n)


def _gated_plan(layer: LayerSpec, device: torch.device, tokens: int) -> KernelPlan:
    size = next(most for most in SIZES if most >= tokens)
    return few_tokens.plan(layer, card_of(device), size, GATED.defines())


def compile_gate(layer: LayerSpec, inputs: int, device: torch.device) -> bool:
    """Returns whether `gated_linear` takes this layer, which has `inputs` before padding."""
    if not layer.shape.can_be_gated or inputs != layer.k:
        return False
    sizes = (size for size in SIZES if size <= layout.MOST_TOKENS)
    load(_gated_plan(layer, device, size).program for size in sizes)
    return True


def gated_linear(x: Tensor, weight: Packed, layer: LayerSpec) -> Tensor:
    """A `gate_up_proj`, and SiLU and multiply, for at most `layout.MOST_TOKENS` tokens."""
    plan = _gated_plan(layer, x.device, len(x))
    return few_tokens.multiply(aligned(x), weight, None, plan, GATED)
