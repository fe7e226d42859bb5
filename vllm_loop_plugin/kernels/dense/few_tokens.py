"""Compiles and launches `few_tokens.cu`."""

import functools
from importlib.resources import files

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.nvrtc import Kernel, compile_cubin

# Every block reads all the tokens, which for more of them costs more than the launches saved.
MOST_TOKENS = 4
_WARPS = 10
_WIDEST = 6400  # the weights of one output that a block's registers hold


def fits(n: int, k: int, gated: bool = False) -> bool:
    return n % 8 == 0 and k % 32 == 0 and k * (1 + gated) <= _WIDEST


def compile_kernel(n: int, k: int, normed: bool, gated: bool) -> bytes:
    defines = {"N": n, "K": k, "NORMED": int(normed), "GATED": int(gated)}
    source = files(__package__).joinpath("few_tokens.cu").read_text()
    return compile_cubin(source, defines | {"TOKENS": MOST_TOKENS, "WARPS": _WARPS}, "sm_90")


@functools.cache
def kernel_for(n: int, k: int, normed: bool, gated: bool, device: torch.device) -> Kernel:
    with torch.cuda.device(device):
        cubin, shared_bytes = compile_kernel(n, k, normed, gated), MOST_TOKENS * (2 * k + 64)
        return Kernel(cubin, "dense_few_tokens", 32 * _WARPS, shared_bytes)


def multiply(
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    number: float,
    total: Tensor | None = None,
    residual: Tensor | None = None,
    norm: Tensor | None = None,
) -> None:
    """Writes `y`, and with a norm `total`. Rows of `x` start at multiples of 16 bytes."""
    (tokens, n), k = y.shape, x.shape[1]
    kernel = kernel_for(n, k, norm is not None, len(weight) > n, x.device)
    kernel(n // 8, y, total, x, residual, norm, weight, tokens, x.stride(0) // 8, float(number))
