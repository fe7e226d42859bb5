"""gpt-oss under `loop_fp4`. vLLM's loader for this model would drop NVFP4's scales."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from typing_extensions import override

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import require_overrides
from vllm_loop_plugin.checkpoint.headers import Weights
from vllm_loop_plugin.quantization.fp4 import UPSTREAM_GPT_OSS
from vllm_loop_plugin.quantization.fp4.experts import Fp4ExpertsMethod
from vllm_loop_plugin.quantization.fp4.formats import REMEDY

GptOss: Any = compat.native_model_class(UPSTREAM_GPT_OSS)

_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj_?(\w*)")
_KINDS = {"blocks": "weight", "scales": "weight_scale", "": "weight"}


def _split_stack(name: str, stack: Tensor, count: int) -> Iterator[tuple[str, int, Tensor]]:
    """Each expert's projections as (vLLM's id, expert, tensor), with the outputs first."""
    if name.endswith(("_scale_2", "input_scale")):  # one for all, or for each expert
        stack = stack.flatten().expand(count) if stack.numel() == 1 else stack
    elif name.endswith("_blocks"):
        stack = stack.flatten(2)
    elif name.endswith(("_proj", "_weight_scale")) and stack.dim() == 3:  # ModelOpt's order
        stack = stack.transpose(1, 2)
    if stack.dim() == 0 or len(stack) != count:
        raise ValueError(f"Tensor {name} does not have the model's {count} experts. {REMEDY}")
    for expert, tensor in enumerate(stack):
        if ".down_proj" in name:
            yield "w2", expert, tensor
        else:
            for first, shard in enumerate(("w1", "w3")):
                yield shard, expert, tensor[first::2] if tensor.numel() > 1 else tensor


class Fp4GptOssForCausalLM(GptOss):
    def __init__(self, vllm_config: Any, prefix: str = "") -> None:
        require_overrides(type(self))
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        layers = {
            module.layer_name: module
            for module in self.modules()
            if isinstance(getattr(module, "quant_method", None), Fp4ExpertsMethod)
        }

        def other_weights() -> Iterator[tuple[str, Tensor]]:
            for name, stack in weights:
                match = _STACK.fullmatch(name)
                if match is None or match[1] not in layers:
                    yield name, stack
                    continue
                layer, kind = layers[match[1]], _KINDS.get(match[3], match[3])
                parameter = getattr(layer, f"{'w2' if match[2] == 'down' else 'w13'}_{kind}", None)
                if parameter is None:
                    raise ValueError(f"Tensor {name} is unexpected. {REMEDY}")
                for shard, expert, tensor in _split_stack(name, stack, layer.global_num_experts):
                    parameter.weight_loader(parameter, tensor, name, shard, expert)

        return super().load_weights(other_weights())
