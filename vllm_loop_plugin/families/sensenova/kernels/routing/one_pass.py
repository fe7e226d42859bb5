"""Compiles and launches `one_pass.cu`."""

import functools
from collections.abc import Sequence
from importlib.resources import files

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.nvrtc import Kernel, compile_cubin
from vllm_loop_plugin.kernels.runtime.ops import runs_hopper_kernels

FEWEST_TOKENS = 2048  # below this, fetching the router into every SM does not pay
_WIDEST = 4096  # whose router fits an SM


def fits(num_streams: int, hidden: int, dtype: torch.dtype) -> bool:
    return (num_streams, hidden % 256, dtype) == (2, 0, torch.bfloat16) and hidden <= _WIDEST


def takes(inputs: Sequence[Tensor | None], streams: Tensor) -> bool:
    """`inputs` are the tensors that `route` is given, and `streams` is its output."""
    tokens, num_streams, hidden = streams.shape
    return (
        tokens >= FEWEST_TOKENS
        and fits(num_streams, hidden, streams.dtype)
        and all(x is not None and x.data_ptr() % 16 == 0 for x in inputs)
        and runs_hopper_kernels(streams.device)
    )


def compile_kernel(hidden: int, rows: int, iterations: int) -> bytes:
    source = files(__package__).joinpath("one_pass.cu").read_text()
    return compile_cubin(source, {"H": hidden, "ROWS": rows, "ITERATIONS": iterations}, "sm_90")


@functools.cache
def _kernel(hidden: int, rows: int, iterations: int, device: torch.device) -> Kernel:
    with torch.cuda.device(device):
        cubin, shared_bytes = compile_kernel(hidden, rows, iterations), (rows - 2) * 2 * hidden * 4
        return Kernel(cubin, "route_one_pass", hidden // 8, shared_bytes)


def route(
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    norm_eps: float,
    pre_scale: float,
    iterations: int,
) -> None:
    normed, _, logits = outputs
    (tokens, hidden), device = normed.shape, normed.device
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    blocks = min(max(processors, -(-tokens // (hidden // 8))), tokens)
    kernel = _kernel(hidden, logits.shape[1], iterations, device)
    kernel(blocks, *inputs, *outputs, tokens, float(norm_eps), float(pre_scale))
