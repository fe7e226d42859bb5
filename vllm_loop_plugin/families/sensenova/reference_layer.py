"""SenseNova-Loop's routed residual around one of transformers' Qwen3.5 layers."""

from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from vllm_loop_plugin.families.sensenova.config import RouterSettings
from vllm_loop_plugin.families.sensenova.kernels.routing import reference
from vllm_loop_plugin.loop.reference import Reference


class Router(nn.Module):
    def __init__(self, settings: RouterSettings, hidden_size: int) -> None:
        super().__init__()
        self.settings = settings
        linear = nn.Linear(settings.streams * hidden_size, settings.rows)
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, state: Tensor, norm: nn.Module, sublayer: Any) -> Tensor:
        """Runs a sublayer on streams [batch, tokens, S, H]."""
        streams, batch_shape = state.flatten(0, 1), state.shape[:2]
        logits = reference.router_logits(streams, self.weight, self.bias)
        read = reference.read(streams, logits, self.settings.pre_scale)
        update = sublayer(norm(read.unflatten(0, batch_shape))).flatten(0, 1)
        return reference.merge(update, streams, logits, self.settings.iterations).view_as(state)


class RoutedLayer(nn.Module):
    """Wraps the modules of a transformers layer, under the checkpoint's names."""

    def __init__(self, upstream: nn.Module, index: int, settings: RouterSettings) -> None:
        super().__init__()
        for name, module in upstream.named_children():
            self.add_module(name, module)
        hidden_size = len(upstream.get_parameter("input_layernorm.weight"))
        self.mhc_attn, self.mhc_ffn = Router(settings, hidden_size), Router(settings, hidden_size)
        self.streams, self.collapses = settings.streams, index == settings.layers[-1]

    def forward(
        self, state: Tensor, position_embeddings: Any, attention_mask: Any = None, **_: object
    ) -> Tensor:
        modules = dict(self.named_children())

        def mix_tokens(x: Tensor) -> Tensor:
            if "linear_attn" in modules:
                return modules["linear_attn"](x)
            return modules["self_attn"](x, position_embeddings, attention_mask)[0]

        if state.dim() == 3:
            state = state[:, :, None].repeat(1, 1, self.streams, 1)
        state = self.mhc_attn(state, self.input_layernorm, mix_tokens)
        state = self.mhc_ffn(state, self.post_attention_layernorm, self.mlp)
        return state.mean(2) if self.collapses else state


class SenseNovaReference(Reference):
    @override
    def stored_layer(self, layer: Any, index: int) -> nn.Module:
        routers = RouterSettings.of(self.config)
        return RoutedLayer(layer, index, routers) if routers and index in routers.layers else layer
