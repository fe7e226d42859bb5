"""The NVFP4 copy of an LM head that vLLM makes for a draft, on the plugin's few-token kernel.

vLLM keeps that copy in Humming's layout, which the kernel reads as it is. So vLLM can still renew
the copy in place after a reload.
"""

from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.quantization.online.nvfp4 import Nvfp4WeightOnlyOnlineLinearMethod

from vllm_loop_plugin.base.contracts import agrees, find_lost_override
from vllm_loop_plugin.kernels.runtime.ops import aligned
from vllm_loop_plugin.kernels.w4.fp4 import few_tokens
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import PAD_N
from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP
from vllm_loop_plugin.kernels.w4.schedule import Shape
from vllm_loop_plugin.quantization.startup import sample_inputs


def _shape_of(head: Any) -> Shape:
    return Shape(
        head.num_embeddings_per_partition, head.embedding_dim, NVFP4_GROUP, head.params_dtype
    )


def _multiply(head: Any, x: Tensor) -> Tensor:
    weight = (head.weight, head.weight_scale, head.weight_scale_2)
    return few_tokens.multiply(x, weight, _shape_of(head), None)


class HeadCopyMethod(Nvfp4WeightOnlyOnlineLinearMethod):
    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None and x.dim() == 2 and 0 < len(x) <= few_tokens.VARIANTS[-1]:
            return _multiply(layer, aligned(x))
        return super().apply(layer, x, bias)


def take_over(head: Any) -> str | None:
    """Returns why not, if it leaves the head on vLLM's kernel."""
    method, shape = head.quant_method, _shape_of(head)
    padded_size = (shape.n + -shape.n % PAD_N) * shape.padded_k
    is_humming = type(method.kernel).__name__ == "HummingNvFp4LinearKernel"
    if not is_humming or (head.weight.nbytes, head.weight_scale_2.numel()) != (padded_size // 2, 1):
        return "vLLM does not keep the copy in Humming's layout"
    for tokens in few_tokens.VARIANTS:  # this also compiles them
        x = sample_inputs(tokens, shape.k, shape.dtype, head.weight.device)
        if not agrees(_multiply(head, x), method.apply(head, x), 0.02):
            return "it does not give the result of vLLM's kernel"
    if not (fault := find_lost_override(HeadCopyMethod)):
        method.__class__ = HeadCopyMethod
    return fault
