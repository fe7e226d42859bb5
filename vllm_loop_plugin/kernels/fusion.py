"""The prologue and the epilogue that a few-token GEMM can fuse, whatever its weights' format.

`include/fusion.cuh` implements them.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.program import Defines, defines

Norm = tuple[Tensor, float]  # an RMSNorm's weight and epsilon


class _Struct(ctypes.Structure):
    _fields_ = (
        ("output_residual", ctypes.c_void_p),
        ("eps_and_scale", ctypes.c_float * 2),
        ("prologue", ctypes.c_void_p * 3),
    )


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """y = scale * gate(norm(x + input_residual) @ W^T + bias) + output_residual.

    The tensors are contiguous, and have the dtype of `x`.
    """

    norm: Norm | None = None
    input_residual: Tensor | None = None
    input_sum: Tensor | None = None  # receives x + input_residual; must not alias either
    # SiLU and multiply. As in vLLM, the weight has the gate projection's rows, then the up one's.
    gated: bool = False
    scale: float = 1.0
    output_residual: Tensor | None = None

    def __post_init__(self) -> None:
        if self.input_residual is not None and (self.norm is None or self.input_sum is None):
            raise ValueError("An input_residual needs a norm, and an input_sum to write to.")

    def defines(self) -> Defines:
        return defines(
            normed=self.norm is not None,
            adds_input=self.input_residual is not None,
            gated=self.gated,
            scaled=self.scale != 1,
            adds_output=self.output_residual is not None,
        )

    def struct(self) -> ctypes.Structure:
        """The kernel's argument."""
        norm, eps = self.norm or (None, 0.0)
        tensors = (self.output_residual, norm, self.input_residual, self.input_sum)
        output_residual, *prologue = (t if t is None else t.data_ptr() for t in tensors)
        return _Struct(output_residual, (eps, self.scale), tuple(prologue))

    def reference(self, x: Tensor, linear: Callable[[Tensor], Tensor]) -> Tensor:
        """The specification, in FP32. With a gate, `linear` returns the gates first."""
        if self.input_residual is not None:
            x = torch.add(x, self.input_residual, out=self.input_sum)
        y = linear(x.float() if self.norm is None else rms_norm(x, *self.norm))
        y = self.scale * (silu_and_multiply(y) if self.gated else y)
        return y if self.output_residual is None else y + self.output_residual


NO_FUSION = Fusion()
GATED = Fusion(gated=True)


def is_gated(fusion: Defines) -> bool:
    return defines(gated=True)[0] in fusion


def is_normed(fusion: Defines) -> bool:
    return defines(normed=True)[0] in fusion


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps)


def silu_and_multiply(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up
