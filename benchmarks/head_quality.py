"""What vLLM's 4-bit LM head costs a model, as the KL divergence from the original on prose.

    python -m benchmarks.head_quality TEXT_FILE... [--model NAME]

It needs vLLM 0.36, whose own function rounds the head, and no GPU. The rest is as in `quality`.
"""

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.online import int4

from benchmarks.quality import read_model, texts_and_model_parser
from tests.support import quantizer


def rounded(head: Tensor) -> Tensor:
    group = int4.Int4PerGroup32AsymLMHeadMethod.group_size
    codes, scales, zeros = int4.quantize_int4_per_group_asym(head.bfloat16(), group)
    steps = codes.unflatten(1, (-1, group)).float() - zeros[..., None]
    return (steps * scales[..., None]).flatten(1)


@torch.no_grad()
def main() -> None:
    args = texts_and_model_parser(__doc__).parse_args()
    model, texts = read_model(args.model, args.texts)
    heads = model.lm_head.weight, rounded(model.lm_head.weight)
    print("| Text | KL divergence | Same top token |\n|---|---|---|")
    for path, windows in zip(args.texts, texts, strict=True):
        states = model.model(windows).last_hidden_state.flatten(0, 1)
        exact, got = ((states @ head.T).log_softmax(-1) for head in heads)
        same = (exact.argmax(-1) == got.argmax(-1)).float().mean()
        print(f"| {path.name} | {quantizer.kl(exact, got):.3f} | {same:.0%} |")


if __name__ == "__main__":
    main()
