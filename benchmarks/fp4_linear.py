"""FP4 linear layers beside stock vLLM's kernels and cuBLAS: `python -m benchmarks.fp4_linear`.

Each is one of vLLM's own layers, loaded with the same random weight. A CUDA graph calls it on
enough copies of that weight to keep them out of L2.
"""

import argparse
import functools
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config

from benchmarks.configs import FP8_PRODUCTS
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
from vllm_loop_plugin.kernels.w4.fp4 import reference
from vllm_loop_plugin.quantization.fp4.config import LoopFp4Config
from vllm_loop_plugin.tools.doctor import humming_compiles_only

# (outputs, inputs): SenseNova-Loop's, then those that Llama-3.1-8B adds.
SHAPES = [
    *[(n, 4096) for n in (64, 4096, 10240, 12288, 24576)],
    (4096, 12288),
    (248320, 4096),
    *[(6144, 4096), (28672, 4096), (4096, 14336), (128256, 4096)],
]
FORMATS = ("nvfp4", "mxfp4")
TOKENS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096)
# "stock" is what vLLM picks by itself. For MXFP4 that rounds the inputs to 8 bits.
# "fp8" is ours with FP8 products.
KERNELS = ("ours", "fp8", "humming", "marlin", "cublas", "stock")
MEANS = [
    ("nvfp4", "ours", ("humming", "marlin")),
    ("mxfp4", "ours", ("humming", "marlin")),
    ("nvfp4", "ours", ("cublas",)),
    ("nvfp4", "fp8", ("cublas",)),
    ("mxfp4", "ours", ("stock",)),
    ("mxfp4", "fp8", ("stock",)),
]

Case = tuple[str, int, int]  # a format and a shape
Check = Callable[[torch.Tensor, dict[str, torch.Tensor]], None]
Timings = Iterator[tuple[int, dict[str, float]]]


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
        is_ours = kernel in ("ours", "fp8")
        method = LoopFp4Config if is_ours else get_quantization_config("compressed-tensors")
        quantization = method.from_config(stored)
    backend = kernel if kernel in ("humming", "marlin") else "auto"
    settings = FP8_PRODUCTS if kernel == "fp8" else {}
    config = VllmConfig(kernel_config=KernelConfig(linear_backend=backend), **settings)
    with set_current_vllm_config(config):
        layer = empty_layer(quantization, *weight.shape)
        if kind == "mxfp4" and backend != "auto":
            layer.scheme = type(layer.scheme)(activation_quant_key=None)  # 16-bit inputs
        return filled(layer, tensors)


def empty_layer(quantization: Any, n: int, k: int) -> Any:
    options = {"params_dtype": torch.bfloat16, "bias": False, "return_bias": False}
    with torch.device("cuda"):
        return RowParallelLinear(
            k, n, quant_config=quantization, prefix="model.layers.0.fc", **options
        )


def filled(layer: Any, tensors: dict[str, torch.Tensor]) -> Any:
    with torch.device("cuda"):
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


def measure(kind: str, n: int, k: int) -> Timings:
    weight = draw_weight(kind, n, k)

    def check(x: torch.Tensor, outputs: dict[str, torch.Tensor]) -> None:
        expected = reference.linear(x.float(), weight)
        for kernel, y in outputs.items():
            error = (y - expected).norm() / expected.norm()
            limit = 0.05 if kernel in ("stock", "fp8") else 0.01
            assert error < limit, (kernel, n, k, len(x), error)

    layers = {kernel: build_layer(kernel, kind, weight) for kernel in KERNELS}
    sizes = dict.fromkeys(layers, weight.codes.nbytes + weight.scales.nbytes)
    return time_layers(layers, k, sizes, check)


def time_layers(
    layers: dict[str, Any], k: int, weight_bytes: dict[str, int], check: Check, rounds: int = 5
) -> Timings:
    """For each number of tokens. `check` is first given the last inputs and their outputs."""
    copies = {}
    for kernel, layer in layers.items():
        own = [parameter.data for parameter in layer.parameters()]
        more = range(1, -(-COLD_BYTES // weight_bytes[kernel]))
        copies[kernel] = [own, *([tensor.clone() for tensor in own] for _ in more)]
    for tokens in TOKENS:
        x = torch.randn(tokens, k, device="cuda", dtype=torch.bfloat16)
        check(x[-8:], {kernel: layer(x)[-8:].clone() for kernel, layer in layers.items()})
        fewest = 1 if tokens > 256 else 8  # a short graph times its own launch
        calls = {kernel: each * -(-fewest // len(each)) for kernel, each in copies.items()}
        graphs = {
            kernel: capture(functools.partial(call_on_copies, layer, calls[kernel], x))
            for kernel, layer in layers.items()
        }
        times = median_microseconds(graphs, rounds)
        del graphs
        torch.cuda.empty_cache()
        yield tokens, {name: time / len(calls[name]) for name, time in times.items()}


def skip_untimed_tiles() -> None:
    humming_compiles_only(TOKENS).start()


def compile_case(case: Case) -> None:
    """Fills Humming's cache on disk."""
    with single_rank(VllmConfig()):
        for kernel in ("ours", "fp8", "humming", "stock"):
            layer = build_layer(kernel, case[0], draw_weight(*case))
            for tokens in TOKENS:
                layer(torch.zeros(tokens, case[2], device="cuda", dtype=torch.bfloat16))


def compile_all(cases: list[Case]) -> None:
    with ProcessPoolExecutor(7, multiprocessing.get_context("spawn"), skip_untimed_tiles) as pool:
        list(pool.map(compile_case, cases))


def print_means(cells: dict[Any, dict[str, float]]) -> None:
    print("| Tokens |", " | ".join(map(str, TOKENS)), "|")
    for kind, ours, rivals in (row for row in MEANS if any(row[0] in cell for cell in cells)):
        means = (
            statistics.geometric_mean(
                min(times[rival] for rival in rivals) / times[ours]
                for times in (cells[kind, n, k, tokens] for n, k in SHAPES)
            )
            for tokens in TOKENS
        )
        print(f"| {kind}, {ours} against {rivals} |", " | ".join(f"{m:.2f}" for m in means), "|")


def time_all(cases: list[Case]) -> None:
    print(f"{describe_machine()}; times in microseconds")
    bandwidth, cells = copy_bytes_per_microsecond(), {}
    print("| Format | N x K | M | Ours | FP8 | Humming | Marlin | cuBLAS | Stock | Byte floor |")
    print("|---" * 10 + "|")
    with single_rank(VllmConfig()):
        for kind, n, k in cases:
            floor = n * k * (0.5 + 1 / (16 if kind == "nvfp4" else 32)) / bandwidth
            for tokens, times in measure(kind, n, k):
                cells[kind, n, k, tokens] = times
                row = " | ".join(f"{time:.1f}" for time in (*times.values(), floor))
                print(f"| {kind} | {n} x {k} | {tokens} | {row} |", flush=True)
    summarize(cells, ["humming", "marlin"], most_few_tokens=16)
    print_means(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    cases = [(kind, n, k) for kind in parser.parse_args().formats for n, k in SHAPES]
    compile_all(cases)
    skip_untimed_tiles()
    time_all(cases)


if __name__ == "__main__":
    main()
