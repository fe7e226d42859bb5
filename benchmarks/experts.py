"""MXFP4 experts beside stock vLLM's W4A16 back ends: `python -m benchmarks.experts [MODEL ...]`.

Each is one of vLLM's own layers, loaded with the same random weights, and given the routing.
A CUDA graph calls enough copies of it to keep the weights out of L2.
"""

import argparse
import functools
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import backend_to_kernel_cls
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.v1.worker.workspace import init_workspace_manager

from benchmarks import timing
from tests.support.configs import single_rank
from vllm_loop_plugin.kernels.w4.experts import reference
from vllm_loop_plugin.quantization.fp4.config import LoopFp4Config
from vllm_loop_plugin.quantization.fp4.experts import activation_of


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int
    is_gpt_oss: bool = False

    @property
    def expert_bytes(self) -> int:
        return 3 * self.hidden * self.width * 17 // 32


MODELS = {
    "qwen3-30b-a3b": Model(128, 8, 2048, 768),
    "gpt-oss-20b": Model(32, 4, 2880, 2880, is_gpt_oss=True),
    "deepseek-v4": Model(256, 6, 4096, 2048),
}
TOKENS = (1, 4, 16, 64, 512, 4096)
SKEWS = {"uniform": 0.0, "skewed": 1.0}  # the n-th expert is drawn with weight n ** -skew
KERNELS = ("ours", "marlin", "humming", "triton")


def draw_projection(model: Model, n: int, k: int, parts: int) -> reference.Projection:
    draw = functools.partial(torch.randint, dtype=torch.uint8)
    return reference.Projection(
        draw(256, (model.experts, n, k // 2)),
        draw(117, 121, (model.experts, n, k // 32)),
        torch.ones(model.experts, parts),
        torch.randn(model.experts, n).bfloat16() if model.is_gpt_oss else None,
    )


def draw_routing(model: Model, tokens: int, skew: float) -> reference.Routing:
    popularity = (torch.randperm(model.experts) + 1.0) ** -skew
    ids = popularity.expand(tokens, -1).multinomial(model.top_k)
    return reference.Routing(ids.int(), torch.randn(ids.shape).softmax(1), None)


def load_stack(layer: Any, name: str, stack: torch.Tensor, is_whole: bool) -> None:
    parameter = getattr(layer, name)
    if is_whole:  # as stock loads gpt-oss, with gate and up interleaved
        parameter.data[tuple(map(slice, stack.shape))] = stack
        return
    shards = {"w2": stack} if "w2" in name else {"w1": stack[:, 0::2], "w3": stack[:, 1::2]}
    for shard, tensors in shards.items():
        for expert, tensor in enumerate(tensors):
            parameter.weight_loader(parameter, tensor, name, shard, expert)


def build_layer(kernel: str, model: Model, projections: list[reference.Projection]) -> Any:
    options = {"activation": "swigluoai", "has_bias": True} if model.is_gpt_oss else {}
    if kernel == "ours":
        backend, quantization = "auto", LoopFp4Config.from_config({"quant_method": "mxfp4"})
    elif model.is_gpt_oss:
        backend, quantization = kernel, GptOssMxfp4Config()
    else:  # only gpt-oss's activation is fused into `triton_kernels`
        backend, quantization = kernel.replace("triton", "triton_unfused"), Mxfp4Config()
    with set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(moe_backend=backend))):
        layer = FusedMoEFactory(
            *model[:4], None, torch.bfloat16, quant_config=quantization, prefix="experts", **options
        ).routed_experts
        method = layer.quant_method
        if backend == "triton":  # the variant that takes the routing, as the others do
            method.experts_cls = backend_to_kernel_cls(method.mxfp4_backend)[-1]
        for stack, (codes, scales, _, bias, _) in zip(("w13", "w2"), projections, strict=True):
            for kind, tensor in {"weight": codes, "weight_scale": scales, "bias": bias}.items():
                if tensor is not None:
                    is_whole = model.is_gpt_oss and kernel != "ours"
                    load_stack(layer, f"{stack}_{kind}", tensor, is_whole)
        method.process_weights_after_loading(layer)
    return layer


def call_in_turn(layers: list[Any], x: torch.Tensor, routings: list[reference.Routing]) -> Any:
    """Returns the last call's output."""
    for number, routing in enumerate(routings):
        y = layers[number % len(layers)].forward_modular(x, routing.weights, routing.ids)
    return y


def measure(model: Model) -> Iterator[tuple[str, int, dict[str, float], float]]:
    """Yields the kind of routing, the tokens, the times, and the bytes of the experts in use."""
    hidden, width = model.hidden, model.width
    stacks = [
        draw_projection(model, 2 * width, hidden, 2),
        draw_projection(model, hidden, width, 1),
    ]
    copies = -(-timing.COLD_BYTES // (model.top_k * model.expert_bytes))
    layers = {k: [build_layer(k, model, stacks) for _ in range(copies)] for k in KERNELS}
    experts = reference.Experts(*stacks, activation_of(layers["ours"][0]), hidden, width, 32)
    for (label, skew), tokens in product(SKEWS.items(), TOKENS):
        x = torch.randn(tokens, hidden).bfloat16()
        calls = copies * (4 if tokens <= 64 else 1)  # a short graph times its own launch
        routings = [draw_routing(model, tokens, skew) for _ in range(calls)]
        last = reference.Routing(routings[-1].ids[-2:], routings[-1].weights[-2:], None)
        expected, works = reference.mix(x[-2:].float(), experts, last), {}
        for kernel, group in layers.items():
            padded = pad(x, (0, group[0].moe_config.hidden_dim - hidden))
            works[kernel] = functools.partial(call_in_turn, group, padded, routings)
            error = (works[kernel]()[-2:, :hidden] - expected).norm() / expected.norm()
            assert error < 0.02, (kernel, tokens, error)
        # Only now: stock's back ends share a workspace, which moves when it grows.
        graphs = {kernel: timing.capture(work) for kernel, work in works.items()}
        times = timing.median_microseconds(graphs, rounds=5)
        used = sum(len(routing.ids.unique()) for routing in routings) / calls
        yield label, tokens, {k: t / calls for k, t in times.items()}, used * model.expert_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all by default")
    names, config, cells = parser.parse_args().models or MODELS, VllmConfig(), {}
    print(f"{timing.describe_machine()}; times in microseconds")
    bandwidth = timing.copy_bytes_per_microsecond()
    print(f"| Model | Routing | M | {' | '.join(KERNELS)} | Byte floor | Ours over the floor |")
    print("|---" * (5 + len(KERNELS)) + "|")
    init_workspace_manager(torch.device("cuda", 0))
    with single_rank(config), set_forward_context(None, config), torch.device("cuda"):
        for name in names:
            for label, tokens, times, size in measure(MODELS[name]):
                cells[name, label, tokens], floor = times, size / bandwidth
                row = " | ".join(f"{time:.1f}" for time in (*times.values(), floor))
                print(f"| {name} | {label} | {tokens} | {row} | {times['ours'] / floor:.1f}x |")
    timing.summarize(cells, KERNELS[1:], most_few_tokens=4)


if __name__ == "__main__":
    main()
