"""vLLM's Gated DeltaNet layer, with its decode steps on one kernel."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.families.sensenova.decode_kernels import MOST_REQUESTS
from vllm_loop_plugin.families.sensenova.kernels.deltanet import decode
from vllm_loop_plugin.families.sensenova.kernels.deltanet.reference import (
    CONV_WIDTH,
    HEAD_SIZE,
    MOST_TOKENS,
    DeltaNet,
    Requests,
)
from vllm_loop_plugin.kernels.runtime.ops import aligned
from vllm_loop_plugin.loop.fused.step import Trial, metadata_of
from vllm_loop_plugin.quantization.few_tokens import few_tokens_of
from vllm_loop_plugin.quantization.unquantized import is_unquantized


def _decoding_requests(step: GDNAttentionMetadata | None) -> Requests | None:
    """None unless all requests decode, or all verify drafts."""
    if step is None or step.num_prefills or bool(step.num_decodes) == bool(step.num_spec_decodes):
        return None
    if step.num_decodes:
        return Requests(step.non_spec_state_indices_tensor[: step.num_actual_tokens, None])
    slots = step.spec_state_indices_tensor[: step.num_spec_decodes]
    return Requests(slots, step.spec_query_start_loc, step.num_accepted_tokens)


class FusedDeltaNet(QwenGatedDeltaNetAttention):
    """A loaded layer is turned into this class, and then given `most_tokens`."""

    most_tokens: int  # of one request in a decode step: one, and its drafts

    @override
    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.forward_cuda(hidden_states)

    @override
    def forward_cuda(self, hidden_states: Tensor, qkvz_input: Any = None) -> Tensor:
        requests = _decoding_requests(metadata_of(self.prefix))
        if requests is None or len(requests.slots) > MOST_REQUESTS:
            return super().forward_cuda(hidden_states, qkvz_input)
        ba = self._plain_ba()
        x = aligned(self._own_ba(hidden_states) if ba is None else hidden_states)
        qkvz, _ = self.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)
        past, states = self.kv_cache
        layer = DeltaNet(
            *(ba, self.conv1d.weight[:, 0], self.A_log, self.dt_bias),
            *(self.norm.weight, self.norm.eps),
            *(past.transpose(1, 2) if is_conv_state_dim_first() else past, states),
        )
        mixed = decode.decode(
            *(x, aligned(qkvz), layer, requests),
            x_is_ready=len(x) <= few_tokens_of(self.in_proj_qkvz),
            next_weights=self._out_weights(),
        )
        return self.out_proj(mixed)[0]

    def _out_weights(self) -> Tensor | None:
        """Whatever its format, `out_proj` reads mostly its largest tensor."""
        if not few_tokens_of(self.out_proj):
            return None
        tensors = (*self.out_proj.parameters(), *self.out_proj.buffers())
        return max(tensors, key=lambda tensor: tensor.nbytes)

    def _own_ba(self, x: Tensor) -> Tensor:
        ba, _ = self.in_proj_ba(x)
        return torch.cat(self.split_ba(ba), dim=1) if self._ba_is_replicated() else ba

    def _ba_is_replicated(self) -> bool:
        return self.disable_tp_for_ba_proj and self.tp_size > 1

    def _plain_ba(self) -> Tensor | None:
        """`in_proj_ba`'s weight, if the kernel can apply it: this rank's rows, with no adapter."""
        if self._ba_is_replicated() or self.vllm_config.lora_config:
            return None
        return self.in_proj_ba.weight if is_unquantized(self.in_proj_ba) else None

    def why_not(self, vllm_config: VllmConfig) -> str | None:
        group, uneven = divmod(self.num_v_heads, self.num_k_heads)
        sizes = (self.head_k_dim, self.head_v_dim, self.conv_kernel_size)
        has_sizes = sizes == (HEAD_SIZE, HEAD_SIZE, CONV_WIDTH) and self.hidden_size % 8 == 0
        is_usual = (self.activation, self.norm.activation, self.beta_scale) == ("silu", "silu", 1)
        dtypes = (vllm_config.model_config.dtype, torch.float32)
        return first_reason(
            (
                uneven or group > decode.LARGEST_CLUSTER or not (has_sizes and is_usual),
                "its kernel needs the published heads and activations",
            ),
            (self.get_state_dtype() != dtypes, "a flag changes the dtype of DeltaNet's caches"),
            (self.most_tokens > MOST_TOKENS, f"it verifies at most {MOST_TOKENS - 1} draft tokens"),
        )

    def compile_kernels(self) -> None:
        heads = (self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size)
        hidden = 0 if self._plain_ba() is None else self.hidden_size
        for tokens in {1, self.most_tokens}:
            decode.compile_kernels(decode.Sizes(*heads, hidden, tokens), self.norm.weight)

    def trial(self, draw: Any) -> Trial:
        """One request, whose last step had one draft token rejected if there are drafts."""
        tokens, device = self.most_tokens, self.A_log.device
        slots = torch.arange(1, 1 + tokens, dtype=torch.int32, device=device)
        starts = slots.new_tensor([0, tokens])
        counts = {"num_prefills": 0, "num_prefill_tokens": 0, "num_actual_tokens": tokens}
        if tokens > 1:
            metadata = GDNAttentionMetadata(
                **counts,
                num_decodes=0,
                num_decode_tokens=0,
                num_spec_decodes=1,
                num_spec_decode_tokens=tokens,
                spec_query_start_loc=starts,
                spec_state_indices_tensor=slots[None],
                spec_sequence_masks=slots[:1] > 0,
                num_accepted_tokens=slots.new_tensor([tokens - 1]),
            )
        else:
            metadata = GDNAttentionMetadata(
                **counts,
                num_decodes=1,
                num_decode_tokens=1,
                num_spec_decodes=0,
                num_spec_decode_tokens=0,
                non_spec_query_start_loc=starts,
                non_spec_state_indices_tensor=slots,
            )
        past, states = (draw(1 + tokens, *shape) for shape in self.get_state_shape())
        inputs = (draw(tokens, self.hidden_size),)
        return Trial(self, self.prefix, metadata, (past, states.float()), inputs)
