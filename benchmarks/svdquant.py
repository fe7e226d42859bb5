"""SVDQuant and AWQ beside vLLM's INT4 kernels and cuBLAS: `python -m benchmarks.svdquant`.

The shapes and the method are those of `fp4_linear`. The rank is 32. vLLM's kernels get the same
codes and scales in groups of 64, with no zero points, smoothing or branch.
"""

import statistics
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization import get_quantization_config

from benchmarks.fp4_linear import (
    SHAPES,
    TOKENS,
    Timings,
    empty_layer,
    filled,
    skip_untimed_tiles,
    time_layers,
)
from benchmarks.timing import copy_bytes_per_microsecond, describe_machine
from tests.support import quantize
from tests.support.configs import single_rank
from tests.support.nunchaku import FORMATS, distance, random_weight
from vllm_loop_plugin.kernels.runtime.card import Card, card_of
from vllm_loop_plugin.kernels.runtime.program import Program, load
from vllm_loop_plugin.kernels.w4.svdquant import layout, reference
from vllm_loop_plugin.kernels.w4.svdquant.linear import programs_for
from vllm_loop_plugin.quantization.svdquant.config import NunchakuConfig
from vllm_loop_plugin.quantization.svdquant.format import NunchakuFormat, Scheme
from vllm_loop_plugin.quantization.svdquant.tensors import pack

OURS = {
    "int4": (Scheme.INT4, 16),
    "int4 A4": (Scheme.INT4, 4),
    "nvfp4": (Scheme.NVFP4, 16),
    "nvfp4 A4": (Scheme.NVFP4, 4),
    "awq": (Scheme.SMOOTHED_AWQ, 16),
    "awq v1": (Scheme.AWQ, 16),
}
STOCK = ("machete", "marlin", "humming")
CHECKED_ROWS = 256  # the last ones
FEW = [tokens for tokens in TOKENS if tokens <= 16]
# (what is timed, what it is compared with, over which numbers of tokens)
SUMMARIES = [
    *((ours, "cublas", tokens) for ours in ("int4", "nvfp4") for tokens in (FEW, [4096])),
    *((ours, "stock", FEW) for ours in ("awq", "awq v1")),
    *((f"{ours} A4", ours, TOKENS) for ours in ("int4", "nvfp4")),
]


def our_layer(scheme: Scheme, bits: int, weight: reference.Weight) -> Any:
    settings = {"vllm_loop_plugin": {"svdquant_activation_bits": bits}}
    with set_current_vllm_config(VllmConfig(additional_config=settings)):
        quantization = NunchakuConfig(NunchakuFormat(**FORMATS[scheme]))
        layer = filled(empty_layer(quantization, *weight.codes.shape), pack(weight))
    assert layer.quant_method.runs_kernels, "the reference would be timed"
    return layer


def stock_layer(backend: str, weight: reference.Weight) -> Any:
    numbers = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
    group = {"format": "pack-quantized", "targets": ["Linear"], "weights": numbers}
    quantization = get_quantization_config("compressed-tensors").from_config(
        quantize.compressed_config(group)
    )
    words = reference.to_nibbles(weight.codes + 8).view(torch.int32)
    with set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(linear_backend=backend))):
        layer = empty_layer(quantization, *weight.codes.shape)
        assert backend in type(layer.scheme.kernel).__name__.lower()
        tensors = {"weight_packed": words, "weight_scale": weight.scales}
        return filled(layer, tensors | {"weight_shape": torch.tensor(weight.codes.shape)})


def plain_weight(n: int, k: int) -> reference.Weight:
    weight = random_weight(Scheme.INT4, n, k, bias=False, device="cuda")
    return reference.Weight(weight.codes, weight.scales)


def our_programs(card: Card) -> set[Program]:
    programs = set()
    for scheme, bits in OURS.values():
        layer = layout.spec_of(random_weight(scheme, 4, 64), torch.bfloat16, rounds=bits == 4)
        for n, k in SHAPES:
            programs |= programs_for(layer._replace(n=n, k=k), card)
    return programs


def call_once(layer: Any, k: int) -> None:
    torch.cuda.synchronize()  # gives this thread the device's context
    layer(torch.zeros(1, k, device="cuda", dtype=torch.bfloat16))


def compile_all() -> None:
    """The plugin's kernels and Humming's, in threads. Layer by layer, that takes minutes."""
    skip_untimed_tiles()
    with ThreadPoolExecutor(6) as pool:
        programs = our_programs(card_of(torch.device("cuda", torch.cuda.current_device())))
        jobs = [pool.submit(load, programs)]
        for n, k in SHAPES:
            jobs.append(pool.submit(call_once, stock_layer("humming", plain_weight(n, k)), k))
        for job in jobs:
            job.result()


def build_layers(n: int, k: int) -> tuple[dict[str, Any], dict[str, Callable[..., torch.Tensor]]]:
    """Also what each one's last outputs should be."""
    layers, oracles = {}, {}

    def add(name: str, layer: Any, weight: reference.Weight, bits: int = 16) -> None:
        rows = weight.rows(slice(-CHECKED_ROWS, None))
        layers[name], oracles[name] = layer, lambda x: reference.linear(x, rows, bits)

    for name, (scheme, bits) in OURS.items():
        weight = random_weight(scheme, n, k, bias=False, device="cuda")
        add(name, our_layer(scheme, bits, weight), weight, bits)
    plain = plain_weight(n, k)
    for backend in STOCK:
        if backend != "machete" or n % 128 == 0:
            add(backend, stock_layer(backend, plain), plain)
    dense = (plain.codes.view(n, -1, 64) * plain.scales[..., None]).view(n, k)
    add("cublas", filled(empty_layer(None, n, k), {"weight": dense}), plain)
    return layers, oracles


def measure(n: int, k: int) -> Timings:
    layers, oracles = build_layers(n, k)

    def check(x: torch.Tensor, outputs: dict[str, torch.Tensor]) -> None:
        for name, y in outputs.items():
            error = distance(y[:, -CHECKED_ROWS:], oracles[name](x))
            assert error < 0.01, (name, n, k, len(x), error)

    sizes = {name: sum(p.nbytes for p in layer.parameters()) for name, layer in layers.items()}
    return time_layers(layers, k, sizes, check, rounds=3)


def main() -> None:
    print(f"{describe_machine()}; times in microseconds", flush=True)
    bandwidth, cells, columns = copy_bytes_per_microsecond(), {}, [*OURS, *STOCK, "cublas"]
    with single_rank(VllmConfig()):
        start = time.perf_counter()
        compile_all()
        print(f"Compiling took {time.perf_counter() - start:.0f} s")
        print(f"| N x K | M | {' | '.join(columns)} | Byte floor |\n{'|---' * (len(columns) + 3)}|")
        for n, k in SHAPES:
            floor = n * k * 17 / 32 / bandwidth
            for tokens, times in measure(n, k):
                fastest = min(times[name] for name in STOCK if name in times)
                cells[n, k, tokens] = times | {"stock": fastest}
                row = " | ".join(f"{times[name]:.2f}" if name in times else "" for name in columns)
                print(f"| {n} x {k} | {tokens} | {row} | {floor:.1f} |", flush=True)

    def mean(ours: str, rival: str, counts: Collection[int]) -> float:
        chosen = (times for (*_, tokens), times in cells.items() if tokens in counts)
        return statistics.geometric_mean(times[rival] / times[ours] for times in chosen)

    print(f"| Tokens | {' | '.join(map(str, TOKENS))} |")
    for pair in dict.fromkeys([("int4", "stock"), *(summary[:2] for summary in SUMMARIES)]):
        row = " | ".join(f"{mean(*pair, [tokens]):.2f}" for tokens in TOKENS)
        print(f"| {' against '.join(pair)} | {row} |")
    for ours, rival, counts in SUMMARIES:
        print(f"{ours} against {rival}, M in {list(counts)}: {mean(ours, rival, counts):.3f}x")


if __name__ == "__main__":
    main()
