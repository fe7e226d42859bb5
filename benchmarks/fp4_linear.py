"""FP4 linear layers beside stock vLLM's kernels and cuBLAS: `python -m benchmarks.fp4_linear`.

Each is one of vLLM's own layers, loaded with the same random weight. A CUDA graph calls it on
enough copies of that weight to keep them out of L2.
"""

import functools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config

from benchmarks.timing import (
    COLD_BYTES,
    capture,
    copy_bytes_per_microsecond,
    describe_machine,
    median_microseconds,
    summarize,
)
from tests.support import quantize
from tests.support.configs import single_rank
from vllm_loop_plugin.kernels.fp4 import reference
from vllm_loop_plugin.quantization.config import LoopFp4Config

# (outputs, inputs): SenseNova-Loop's, then those that Llama-3.1-8B adds.
SHAPES = [
    *[(n, 4096) for n in (64, 4096, 10240, 12288, 24576)],
    (4096, 12288),
    (248320, 4096),
    *[(6144, 4096), (28672, 4096), (4096, 14336), (128256, 4096)],
]
CASES = [(kind, n, k) for kind in ("nvfp4", "mxfp4") for n, k in SHAPES]
TOKENS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096)
# "stock" is what vLLM picks by itself. For MXFP4 that rounds the inputs to 8 bits.
KERNELS = ("ours", "humming", "marlin", "cublas", "stock")


def draw_weight(kind: str, n: int, k: int) -> reference.Fp4Weight:
    draw = functools.partial(torch.randint, dtype=torch.uint8, device="cuda")
    scales = draw(0x60, 0x7F, (n, k // 16)) if kind == "nvfp4" else draw(117, 121, (n, k // 32))
    factors = torch.full((n,), 2.0**-15 if kind == "nvfp4" else 1.0, device="cuda")
    return reference.Fp4Weight(draw(256, (n, k // 2)), scales, factors)


def build_layer(kernel: str, kind: str, weight: reference.Fp4Weight) -> Any:
    stored = quantize.compressed_config(quantize.compressed_group(kind, inputs=False))
    tensors = {"weight_packed": weight.codes, "weight_scale": weight.scales}
    if kind == "nvfp4":
        tensors["weight_scale"] = weight.scales.view(torch.float8_e4m3fn)
        tensors["weight_global_scale"] = 1 / weight.factors[:1]
    if kernel == "cublas":
        dense = reference.decode(weight.codes, weight.scales) * weight.factors[0]
        quantization, tensors = None, {"weight": dense.bfloat16()}
    else:
        method = (
            LoopFp4Config if kernel == "ours" else get_quantization_config("compressed-tensors")
        )
        quantization = method.from_config(stored)
    backend = kernel if kernel in ("humming", "marlin") else "auto"
    config = VllmConfig(kernel_config=KernelConfig(linear_backend=backend))
    with set_current_vllm_config(config), torch.device("cuda"):
        options = {"params_dtype": torch.bfloat16, "bias": False, "return_bias": False}
        layer = RowParallelLinear(
            *weight.shape[::-1], quant_config=quantization, prefix="layer", **options
        )
        if kind == "mxfp4" and backend != "auto":
            layer.scheme = type(layer.scheme)(activation_quant_key=None)  # 16-bit inputs
        for name, tensor in tensors.items():
            getattr(layer, name).weight_loader(getattr(layer, name), tensor)
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def call_on_copies(layer: Any, copies: list[list[torch.Tensor]], x: torch.Tensor) -> None:
    parameters = list(layer.parameters())
    for tensors in copies:
        for parameter, tensor in zip(parameters, tensors, strict=True):
            parameter.data = tensor
        layer(x)


def measure(kind: str, n: int, k: int) -> Iterator[tuple[int, dict[str, float]]]:
    weight = draw_weight(kind, n, k)
    layers = {kernel: build_layer(kernel, kind, weight) for kernel in KERNELS}
    count = -(-COLD_BYTES // (weight.codes.nbytes + weight.scales.nbytes))
    copies = {
        kernel: [[p.data.clone() for p in layer.parameters()] for _ in range(count)]
        * -(-8 // count)
        for kernel, layer in layers.items()
    }
    for tokens in TOKENS:
        x = torch.randn(tokens, k, device="cuda", dtype=torch.bfloat16)
        expected = reference.linear(x[-8:].float(), weight)
        graphs, calls = {}, count if tokens > 256 else None  # a short graph times its own launch
        for kernel, layer in layers.items():
            error = (layer(x)[-8:] - expected).norm() / expected.norm()
            assert error < (0.05 if kernel == "stock" else 0.01), (kernel, n, k, tokens, error)
            graphs[kernel] = capture(
                functools.partial(call_on_copies, layer, copies[kernel][:calls], x)
            )
        times = median_microseconds(graphs, rounds=5)
        del graphs
        torch.cuda.empty_cache()
        yield tokens, {name: time / len(copies[name][:calls]) for name, time in times.items()}


def compile_case(case: tuple[str, int, int]) -> None:
    """Fills Humming's cache on disk."""
    with single_rank(VllmConfig()):
        for kernel in ("ours", "humming", "stock"):
            layer = build_layer(kernel, case[0], draw_weight(*case))
            for tokens in TOKENS:
                layer(torch.zeros(tokens, case[2], device="cuda", dtype=torch.bfloat16))


def compile_all() -> None:
    with ProcessPoolExecutor(7, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_case, CASES))


def main() -> None:
    print(f"{describe_machine()}; times in microseconds")
    bandwidth, cells = copy_bytes_per_microsecond(), {}
    print("| Format | N x K | M | Ours | Humming | Marlin | cuBLAS BF16 | Stock | Byte floor |")
    print("|---" * 9 + "|")
    with single_rank(VllmConfig()):
        for kind, n, k in CASES:
            floor = n * k * (0.5 + 1 / (16 if kind == "nvfp4" else 32)) / bandwidth
            for tokens, times in measure(kind, n, k):
                cells[kind, n, k, tokens] = times
                row = " | ".join(f"{time:.1f}" for time in (*times.values(), floor))
                print(f"| {kind} | {n} x {k} | {tokens} | {row} |", flush=True)
    summarize(cells, ["humming", "marlin"], most_few_tokens=16)
    summarize(cells, ["stock"], most_few_tokens=16)


if __name__ == "__main__":
    compile_all()
    main()
