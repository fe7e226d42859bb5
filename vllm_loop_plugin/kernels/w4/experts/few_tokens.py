"""Compiles and launches `few_tokens.cu`, on experts that `humming.pack` has packed."""

import functools
from importlib.resources import files

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.nvrtc import Kernel
from vllm_loop_plugin.kernels.w4.experts.reference import Experts, Routing
from vllm_loop_plugin.kernels.w4.fp4.cuda_source import Shape, compile_for_hopper

# Each token reads its experts for itself, which stops paying once tokens share many of them.
MOST_TOKENS = 4
_LARGEST_CLUSTER = 8


def _schedule(shape: Shape, top_k: int, is_down: bool) -> dict[str, int]:
    rounds = -(-top_k // _LARGEST_CLUSTER)
    return {
        "IS_DOWN": int(is_down),
        "TOP_K": top_k,
        "SPLIT": -(-top_k // rounds) if is_down else 1,
        "WARPS": 8 if shape.k > 1024 else 4,
    }


def compile_kernel(shape: Shape, top_k: int, is_down: bool) -> bytes:
    source = files(__package__) / "few_tokens.cu"
    return compile_for_hopper(source, shape, **_schedule(shape, top_k, is_down))


@functools.cache
def _kernel(shape: Shape, top_k: int, is_down: bool, device: torch.device) -> tuple[Kernel, int]:
    """Also the number of blocks for each row of the output."""
    schedule = _schedule(shape, top_k, is_down)
    with torch.cuda.device(device):
        kernel = Kernel(
            compile_kernel(shape, top_k, is_down), "fp4_experts", 32 * schedule["WARPS"]
        )
    return kernel, -(-shape.n // 64) * schedule["SPLIT"]


def mix(x: Tensor, experts: Experts, routing: Routing) -> Tensor:
    """The first call compiles. Ids are int32."""
    top_k, hidden, width = routing.ids.shape[1], experts.hidden, experts.width
    inner, total = x.new_empty(len(x) * top_k, width), torch.empty_like(x)
    for y, inputs, projection, n in (
        (inner, x, experts.gate_up, 2 * width),
        (total, inner, experts.down, hidden),
    ):
        shape = Shape(n, inputs.shape[1], experts.group, x.dtype)
        kernel, blocks = _kernel(shape, top_k, y is total, x.device)
        kernel(len(y) * blocks, y, inputs, *projection, *routing, *experts.activation)
    return total
