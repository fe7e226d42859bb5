"""Compiles and launches `few_tokens.cu`."""

import functools
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import torch
from torch import Tensor

from vllm_loop_plugin.kernels.runtime.nvrtc import Kernel
from vllm_loop_plugin.kernels.w4.fp4.cuda_source import Shape, compile_for_hopper
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import Packed
from vllm_loop_plugin.kernels.w4.fp4.schedule import Schedule, choose_schedule, spread

VARIANTS = (8, 16, 32)  # the most tokens that each takes
HEADER, SOURCE = files(__package__) / "memory.cuh", files(__package__) / "few_tokens.cu"


def compile_variant(shape: Shape, schedule: Schedule) -> bytes:
    defines = {name.upper(): value for name, value in schedule._asdict().items()}
    return compile_for_hopper(SOURCE, shape, HEADER, **defines)


@functools.cache
def variants_for(
    shape: Shape, device: torch.device, spreads: bool
) -> list[tuple[Schedule, Kernel]]:
    """The first call compiles, so make it before serving."""
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    schedules = [choose_schedule(shape, tokens, processors) for tokens in VARIANTS]
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(functools.partial(compile_variant, shape), schedules))

    def load(schedule: Schedule, cubin: bytes) -> Kernel:
        threads, size = 32 * schedule.warps_n * schedule.warps_k, schedule.shared_bytes(shape)
        size = spread(size, schedule.blocks(shape), schedule.split, processors) if spreads else size
        return Kernel(cubin, "fp4_few_tokens", threads, size)

    with torch.cuda.device(device):
        return [(s, load(s, cubin)) for s, cubin in zip(schedules, cubins, strict=True)]


def multiply(
    x: Tensor, weight: Packed, shape: Shape, bias: Tensor | None, spreads: bool = False
) -> Tensor:
    """Contiguous [tokens, K] -> [tokens, N], for 1 to 32 tokens."""
    tokens, y = len(x), x.new_empty(len(x), shape.n)
    variants = variants_for(shape, x.device, spreads)
    schedule, kernel = next(v for v in variants if tokens <= v[0].tokens)
    kernel(schedule.blocks(shape), y, x, weight.codes, weight.scales, weight.factors, bias, tokens)
    return y
