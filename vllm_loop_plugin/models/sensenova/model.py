"""SenseNova-Loop on the Qwen3.5 that vLLM has for this platform."""

from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_loop_plugin import compat
from vllm_loop_plugin.checkpoint.sensenova import RouterSettings
from vllm_loop_plugin.models.families import SENSENOVA_BASE
from vllm_loop_plugin.models.looped.model import LoopedModel
from vllm_loop_plugin.models.sensenova.routed_layer import RoutedLayer

Qwen3_5: Any = compat.native_model_class(SENSENOVA_BASE)


class SenseNovaLoopForConditionalGeneration(LoopedModel, Qwen3_5):
    unused_tensors = ("model.language_model.loop_gate.logits",)

    def adapt_stored_layers(self, decoder: Any, vllm_config: VllmConfig) -> None:
        routing = RouterSettings.of(vllm_config.model_config.hf_config)
        for index, layer in enumerate(decoder.layers):
            # Trained in FP32. vLLM would round it, and its CPU kernels need it rounded.
            if layer.layer_type == "linear_attention" and current_platform.is_cuda():
                layer.linear_attn.dt_bias.data = layer.linear_attn.dt_bias.data.float()
            if routing is not None and index in routing.layers:
                decoder.layers[index] = RoutedLayer(layer, index, routing, vllm_config)
