"""What FP8 products cost a model in NVFP4, as the KL divergence and the perplexity on prose.

    python -m benchmarks.fp8_quality TEXT_FILE... [--model NAME]

It needs no GPU: the kernels' reference rounds every token. The rest is as in `quality`.
"""

import functools
import math
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.quality import make_checkpoint, read_model, texts_and_model_parser
from tests.support import oracle, quantizer
from vllm_loop_plugin.kernels.w4.fp4 import reference
from vllm_loop_plugin.kernels.w4.fp8 import reference as fp8_reference

PRODUCTS = {"NVFP4": reference.linear, "NVFP4 with FP8 products": fp8_reference.linear}


def nvfp4_weights(model: str) -> dict[str, reference.Fp4Weight]:
    with tempfile.TemporaryDirectory() as scratch:
        make_checkpoint(model, "nvfp4", Path(scratch, "nvfp4"))
        stored = oracle.read_tensors(Path(scratch, "nvfp4"))
    paths = (name.removesuffix(".weight_packed") for name in stored if "weight_packed" in name)
    return {
        path: reference.Fp4Weight(
            codes := stored[f"{path}.weight_packed"],
            stored[f"{path}.weight_scale"].view(torch.uint8),
            (1 / stored[f"{path}.weight_global_scale"]).expand(len(codes)),
        )
        for path in paths
    }


@torch.no_grad()
def main() -> None:
    args = texts_and_model_parser(__doc__).parse_args()
    model, texts = read_model(args.model, args.texts)
    weights = nvfp4_weights(args.model)

    def log_probs(windows: Tensor) -> Tensor:
        return model(windows, use_cache=False).logits.log_softmax(-1)

    def print_row(label: str) -> None:
        cells = []
        for windows, exact in zip(texts, expected, strict=True):
            got = log_probs(windows)
            loss = -got[:, :-1].gather(2, windows[:, 1:, None]).mean()
            cells.append(f"{quantizer.kl(exact, got):.4f} | {math.exp(loss):.2f}")
        print(f"| {label} |", " | ".join(cells), "|", flush=True)

    expected = list(map(log_probs, texts))
    print("| |", " | ".join(f"{path.name}: KL | Perplexity" for path in args.texts), "|")
    print_row("The original")
    for label, linear in PRODUCTS.items():
        for path, weight in weights.items():
            module = model.get_submodule(path)
            module.forward = functools.partial(linear, weight=weight, bias=module.bias)
        print_row(label)


if __name__ == "__main__":
    main()
