"""vLLM's Gated DeltaNet layer, with its decode steps on one kernel."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.families.sensenova.deltanet_trial import deltanet_trial
from vllm_loop_plugin.families.sensenova.kernels.deltanet import cases, decode
from vllm_loop_plugin.families.sensenova.kernels.deltanet.reference import (
    CONV_WIDTH,
    HEAD_SIZE,
    MOST_TOKENS,
    DeltaNet,
    Requests,
    Ring,
)
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import platform_card
from vllm_loop_plugin.kernels.runtime.ops import aligned
from vllm_loop_plugin.kernels.runtime.samples import Draw
from vllm_loop_plugin.kernels.runtime.support import current_device
from vllm_loop_plugin.loop.fused.step import Trial, metadata_of
from vllm_loop_plugin.quantization.few_tokens import few_tokens_of
from vllm_loop_plugin.quantization.unquantized import is_unquantized


def _decoding_requests(step: GDNAttentionMetadata | None) -> int:
    """The number of requests if all decode or all verify drafts, and else 0."""
    if step is None or step.num_prefills or bool(step.num_decodes) == bool(step.num_spec_decodes):
        return 0
    return step.num_spec_decodes or step.num_actual_tokens


class FusedDeltaNet(QwenGatedDeltaNetAttention):
    """A loaded layer is turned into this class, and then given `most_tokens`."""

    most_tokens: int  # of one request in a decode step: one, and its drafts
    _most_requests = decode.MOST_REQUESTS

    @override
    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.forward_cuda(hidden_states)

    @override
    def forward_cuda(self, hidden_states: Tensor, qkvz_input: Any = None) -> Tensor:
        step = metadata_of(self.prefix)
        if not 0 < _decoding_requests(step) <= self._most_requests:
            return super().forward_cuda(hidden_states, qkvz_input)
        requests = self._decoding(step) if step.num_decodes else self._verifying(step)
        ba = self._plain_ba()
        x = aligned(self._own_ba(hidden_states) if ba is None else hidden_states)
        qkvz, _ = self.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)
        past, states = self.kv_cache[:2]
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

    def _decoding(self, step: GDNAttentionMetadata) -> Requests:
        slots = step.non_spec_state_indices_tensor[: step.num_actual_tokens, None]
        if not self.use_replayssm:
            return Requests(slots)
        planned, window = (step.write_pos_d, step.is_flush_d), self.replayssm_buffer_len
        if self._plans_replayssm_decode:  # for all layers of its cache group
            plan_replayssm_decode(
                *(self._replayssm_ring_start, slots, *planned, window),
                seq_lens=step.replayssm_seq_lens_d,
                align_block_size=step.replayssm_align_block_size,
            )
        _, _, deltas, keys, gates, _ = self.kv_cache
        return Requests(slots, ring=Ring(deltas, keys, gates, *planned, window))

    def _verifying(self, step: GDNAttentionMetadata) -> Requests:
        slots, ring = step.spec_state_indices_tensor[: step.num_spec_decodes], None
        if self.use_replayssm:  # a request then has one slot, whatever its tokens
            slots = slots[:, :1].expand(-1, self.most_tokens)
            _, _, deltas, keys, gates, trackers = self.kv_cache
            ring = Ring(deltas, keys, gates, trackers, None, self.replayssm_buffer_len)
        return Requests(slots, step.spec_query_start_loc, step.num_accepted_tokens, ring)

    def _ring_sizes(self) -> tuple[int, int]:
        """The ring's length, and its window."""
        if not self.use_replayssm:
            return 0, 0
        return self.get_state_shape()[2][1], self.replayssm_buffer_len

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
        return (
            first_reason(
                (
                    uneven or group > decode.LARGEST_CLUSTER or not (has_sizes and is_usual),
                    "its kernel needs the published heads and activations",
                ),
                (
                    self.get_state_dtype()[:2] != dtypes,
                    "a flag changes the dtype of DeltaNet's caches",
                ),
                (
                    self.most_tokens > MOST_TOKENS,
                    f"it verifies at most {MOST_TOKENS - 1} draft tokens",
                ),
                (
                    self._ring_sizes()[0] > decode.LONGEST_RING,
                    f"--replayssm-buffer-len plus the drafts is over {decode.LONGEST_RING}",
                ),
            )
            or self._check_on_this_gpu()
        )

    def _own_heads(self) -> tuple[int, int]:
        return self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size

    def _check_on_this_gpu(self) -> str | None:
        if platform_card().is_tuned:
            return None
        key = (*self._own_heads(), self.hidden_size, self.norm.weight.dtype)
        device = current_device()
        verdict = self_check.verdict("deltanet", key, lambda: cases.cases(*key, device), device)
        self._most_requests = verdict.most_tokens
        return verdict.why_not

    def compile_kernels(self) -> None:
        hidden = 0 if self._plain_ba() is None else self.hidden_size
        for tokens in {1, self.most_tokens}:
            sizes = decode.Sizes(*self._own_heads(), hidden, tokens, *self._ring_sizes())
            decode.compile_kernels(sizes, self.norm.weight)

    def trial(self, draw: Draw) -> Trial:
        return deltanet_trial(self, draw)
