"""SenseNova-Loop's model class, a subclass of vLLM's Qwen3.5 for this platform."""

import functools
from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.patches import substituting
from vllm_loop_plugin.families.sensenova import UPSTREAM
from vllm_loop_plugin.families.sensenova.config import RouterSettings, embedding_group_size
from vllm_loop_plugin.families.sensenova.decode_kernels import use_decode_kernels
from vllm_loop_plugin.families.sensenova.dflash import tune_dflash_after_loading
from vllm_loop_plugin.families.sensenova.draft_head import choose_draft_head
from vllm_loop_plugin.families.sensenova.embedding import Int4EmbeddingMethod
from vllm_loop_plugin.families.sensenova.routed_layer import RoutedLayer
from vllm_loop_plugin.families.sensenova.steady_decode import (
    STEADY_DECODE,
    offer_steady_decode,
    why_no_steady_decode,
)
from vllm_loop_plugin.loop.model import LoopedModel
from vllm_loop_plugin.quantization.svdquant.awq import take_over_awq_layers

Qwen3_5: Any = compat.native_model_class(UPSTREAM)


def _packed_embedding(group_size: int, table: Any) -> Any:
    if not isinstance(table, VocabParallelEmbedding):  # a later pipeline stage has none
        return table
    method = Int4EmbeddingMethod(group_size)
    return VocabParallelEmbedding(table.num_embeddings, table.embedding_dim, quant_method=method)


def _limit_4_bit_layers_to_one_block_per_sm(decoder: Any) -> None:
    """They launch while a smaller kernel still occupies some SMs, and would double up."""
    for module in decoder.modules():
        if hasattr(getattr(module, "quant_method", None), "one_block_per_sm"):
            module.quant_method.one_block_per_sm = True


class SenseNovaLoopForConditionalGeneration(LoopedModel, Qwen3_5):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        group_size = embedding_group_size(vllm_config.model_config.hf_config)
        packed = {"embed_tokens": functools.partial(_packed_embedding, group_size)}
        with substituting(packed if group_size else {}):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        choose_draft_head(self.language_model.lm_head, vllm_config)
        if getattr(vllm_config.speculative_config, "method", None) == "dflash":
            tune_dflash_after_loading()
        if self._paths.choose(STEADY_DECODE, why_no_steady_decode(vllm_config)):
            offer_steady_decode(self, self._paths)

    def adapt_stored_layers(self, decoder: Any, vllm_config: VllmConfig) -> None:
        take_over_awq_layers(self.language_model, vllm_config)
        _limit_4_bit_layers_to_one_block_per_sm(decoder)
        routing = RouterSettings.of(vllm_config.model_config.hf_config)
        for index in range(decoder.start_layer, decoder.end_layer):  # this pipeline stage's
            layer = decoder.layers[index]
            # `dt_bias` was trained in FP32. vLLM rounds it, which only its CPU kernels need.
            if layer.layer_type == "linear_attention" and current_platform.is_cuda():
                layer.linear_attn.dt_bias.data = layer.linear_attn.dt_bias.data.float()
            if routing is not None and index in routing.layers:
                decoder.layers[index] = RoutedLayer(layer, index, routing, vllm_config)

    def choose_kernels(self, vllm_config: VllmConfig) -> None:
        use_decode_kernels(self._decoder().layers, [self.language_model.lm_head], vllm_config)

    def process_weights_after_loading(self) -> None:
        # This waits for the load, since a method that repacks the LM head may add a `weight`.
        config, decoder, head = self._engine_config, self._decoder(), self.language_model.lm_head
        for table in (decoder.embed_tokens, head) if config.lora_config else ():
            if isinstance(table, VocabParallelEmbedding):
                compat.let_lora_wrap(table, config.model_config.dtype)
        super().process_weights_after_loading()

    @override
    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: object,
    ) -> Any:
        output = super().forward(
            input_ids, positions, intermediate_tensors, inputs_embeds, **kwargs
        )
        # A DFlash draft names each hidden state that it reads by the number of visits before it.
        # One more than the plan has means the final norm's output, which vLLM does not collect.
        decoder = self.language_model.model
        if decoder.end_layer + 1 in decoder.aux_hidden_state_layers:
            hidden_states, features = output
            return hidden_states, [*features, hidden_states]
        return output
