"""vLLM's MLA layer, with the latent's norm, the rotation and the cache write in one kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.kernels.runtime.support import uses_gpu_kernels
from vllm_loop_plugin.minicpm3.backends import CONTEXT_ROWS
from vllm_loop_plugin.minicpm3.dequantize import recover_weight
from vllm_loop_plugin.minicpm3.kernels import fused, reference


class _Dequantized(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.quant_method = weight, None


def _check_arguments(q: Tensor, positions: Tensor, options: dict[str, Any]) -> None:
    remedy = "VLLM_MLA_DISABLE=1 runs it without the latent cache."
    if positions.dtype != torch.int64 or positions.shape != q.shape[:1]:
        raise BrokenContractError("MLAAttention no longer passes `k_pe` on untouched", remedy)
    if given := [name for name, value in options.items() if value is not None]:
        raise BrokenContractError(f"MLAAttention passes `{given[0]}`, which is unknown", remedy)


class LatentAttention(MLAAttention):
    """Called with queries and cache rows as projected, and with positions in place of `k_pe`."""

    def __init__(self, norm: Any, rotary: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.norm, self.rotary = norm, rotary
        self._prepare = (
            fused if uses_gpu_kernels(get_current_vllm_config()) else reference
        ).prepare

    @override
    def process_weights_after_loading(self, *args: Any, **kwargs: Any) -> None:
        linear: Any = self.kv_b_proj
        if not isinstance(linear.quant_method, UnquantizedLinearMethod):
            self.kv_b_proj: Any = _Dequantized(recover_weight(linear, self.norm.weight))
        try:
            super().process_weights_after_loading(*args, **kwargs)
        finally:
            self.kv_b_proj = linear
        self._k_scale.fill_(1)  # a checkpoint's scale is for expanded keys

    def _layer(self, cache: Tensor) -> reference.LayerTensors:
        rotary, norm = self.rotary, self.norm
        if hasattr(rotary, "long_short_cos_sin_cache"):  # LongRoPE: one table after the other
            first = rotary.original_max_position_embeddings if rotary.use_long_rope else 0
            angles = rotary.long_short_cos_sin_cache[first:]
        else:
            angles = rotary.cos_sin_cache
        if self.kv_cache_dtype.startswith("fp8"):
            cache = cache.view(torch.float8_e4m3fn)
        return reference.LayerTensors(
            angles, norm.weight, norm.variance_epsilon, cache, self._k_scale
        )

    def _warm_up(self, q: Tensor, rows: Tensor, positions: Tensor) -> None:
        """Compiles the absorbed and the expanded form, whatever lengths vLLM warms up with."""
        dtype = torch.uint8 if self.kv_cache_dtype.startswith("fp8") else rows.dtype
        layer = self._layer(rows.new_empty(1, 16, rows.shape[1], dtype=dtype))
        nowhere = torch.full_like(positions[:1], -1)
        for keys in (self.W_UK_T, None):
            self._prepare(q[:1], rows[:1], positions[:1], nowhere, layer, keys)

    @override
    def forward_impl(
        self,
        q: Tensor,
        k_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        rows, positions, cache, metadata = k_c_normed, k_pe, kv_cache, attn_metadata
        if metadata is None:  # vLLM is measuring memory or capturing piecewise CUDA graphs
            _check_arguments(q, positions, options)
            self._warm_up(q, rows, positions)
            if hasattr(self.impl, "reserve_workspace"):  # newer than 0.32
                self.impl.reserve_workspace()
            # At its peak a prefill holds five sets of keys and values for each new token, and two
            # for each cached one. vLLM's own estimate leaves out more than half of that.
            q.new_empty(5 * len(q) + 2 * CONTEXT_ROWS, self.num_heads, q.shape[2] + self.v_head_dim)
            return output.zero_()
        layer, tensors = self._layer(cache), (q, rows, positions, metadata.slot_mapping)
        # Requests with few new tokens come first, and attend in absorbed form.
        few, tokens = metadata.num_decode_tokens, metadata.num_actual_tokens
        if few:
            queries, *_rest = self._prepare(*(t[:few] for t in tensors), layer, self.W_UK_T)
            mixed, _lse = self.impl.forward_mqa(queries, layer.cache, metadata, self)
            self._v_up_proj(mixed, output[:few])
        if tokens > few:
            queries, latent, k_rope = self._prepare(*(t[few:tokens] for t in tensors), layer, None)
            context = (layer.cache, metadata, self._k_scale)
            self.impl.forward_mha(queries, latent, k_rope[:, None], *context, output[few:tokens])
        return output
