"""The NVFP4 copy of an LM head that vLLM makes for a draft, on the plugin's few-token kernel.

vLLM keeps that copy in Humming's layout, which the kernel reads as it is. So vLLM can still renew
the copy in place after a reload.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.quantization.online.nvfp4 import Nvfp4WeightOnlyOnlineLinearMethod

from vllm_loop_plugin.base.contracts import agrees, find_lost_override
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import platform_card
from vllm_loop_plugin.kernels.runtime.ops import aligned
from vllm_loop_plugin.kernels.runtime.samples import sample_inputs
from vllm_loop_plugin.kernels.w4.fp4 import few_tokens
from vllm_loop_plugin.kernels.w4.fp4.cases import FEW_TOKENS
from vllm_loop_plugin.kernels.w4.fp4.humming_layout import packed_shape
from vllm_loop_plugin.kernels.w4.fp4.reference import NVFP4_GROUP
from vllm_loop_plugin.kernels.w4.shape import Shape


def _shape_of(head: Any) -> Shape:
    sizes = (head.num_embeddings_per_partition, head.embedding_dim, NVFP4_GROUP)
    return packed_shape(*sizes, head.params_dtype, head.weight.device)


def _multiply(head: Any, x: Tensor) -> Tensor:
    weight = (head.weight, head.weight_scale, head.weight_scale_2)
    return few_tokens.multiply(x, weight, _shape_of(head), None)


class HeadCopyMethod(Nvfp4WeightOnlyOnlineLinearMethod):
    few_tokens: int

    @override
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None and x.dim() == 2 and 0 < len(x) <= self.few_tokens:
            return _multiply(layer, aligned(x))
        return super().apply(layer, x, bias)


def take_over(head: Any) -> str | None:
    """Returns why not, if it leaves the head on vLLM's kernel."""
    method, shape = head.quant_method, _shape_of(head)
    padded_size = shape.padded_n * shape.padded_k
    is_humming = type(method.kernel).__name__ == "HummingNvFp4LinearKernel"
    if not is_humming or (head.weight.nbytes, head.weight_scale_2.numel()) != (padded_size // 2, 1):
        return "vLLM does not keep the copy in Humming's layout"
    for tokens in few_tokens.VARIANTS:  # this also compiles them
        x = sample_inputs(tokens, shape.k, shape.dtype, head.weight.device)
        if not agrees(_multiply(head, x), method.apply(head, x), 0.02):
            return "it does not give the result of vLLM's kernel"
    most_tokens, fault = few_tokens.VARIANTS[-1], find_lost_override(HeadCopyMethod)
    if not (fault or platform_card().is_tuned):
        verdict = self_check.verdict("draft_head", shape, lambda: _cases(head), head.weight.device)
        most_tokens, fault = verdict.most_tokens, verdict.why_not
    if not fault:
        method.__class__, method.few_tokens = HeadCopyMethod, most_tokens
    return fault


def _cases(head: Any) -> Iterator[self_check.Case]:
    ours, rival = (functools.partial(f, head) for f in (_multiply, head.quant_method.apply))
    for tokens in FEW_TOKENS:
        x = sample_inputs(tokens, head.embedding_dim, head.params_dtype, head.weight.device)
        yield self_check.stateless_case(x, ours, rival, reference=rival)
