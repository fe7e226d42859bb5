"""The INT4 embedding table of SenseNova-Loop's AWQ checkpoint. It stays packed in memory."""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.utils import set_weight_attrs

from vllm_loop_plugin.base.contracts import require_overrides
from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.families.sensenova.kernels.int4_embedding import fused, reference
from vllm_loop_plugin.kernels.runtime.support import why_no_gpu_kernels


class Int4EmbeddingMethod(QuantizeMethodBase):
    def __init__(self, group_size: int) -> None:
        require_overrides(type(self))
        self._group_size = group_size
        config = get_current_vllm_config()
        self._is_fused = tuned_paths(config).choose("INT4 embedding", why_no_gpu_kernels(config))

    @override
    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._dtype, groups = params_dtype, input_size // self._group_size
        for name, (columns, dtype) in {
            "qweight": (input_size // reference.PER_WORD, torch.int32),
            "qzeros": (-(-groups // reference.PER_WORD), torch.int32),
            "scales": (groups, torch.float16),
        }.items():
            table = torch.empty(sum(output_partition_sizes), columns, dtype=dtype)
            layer.register_parameter(name, nn.Parameter(table, requires_grad=False))
            set_weight_attrs(getattr(layer, name), {"output_dim": 0} | extra_weight_attrs)

    @override
    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        look_up = fused.int4_embedding if self._is_fused else reference.int4_embedding
        return look_up(ids, layer.qweight, layer.qzeros, layer.scales, self._dtype)

    @override
    def apply(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        raise ValueError(
            "tie_word_embeddings is true, but an INT4 embedding cannot be the output head. "
            "Use a checkpoint with an lm_head of its own."
        )
