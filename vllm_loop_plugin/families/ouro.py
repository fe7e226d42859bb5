"""ByteDance's Ouro: all layers of a Llama run `total_ut_steps` times, with a norm after each pass.

A gate can choose, for each token, which pass's output goes to the LM head. As in the publisher's
code, the later passes still run for that token, because later tokens attend to their KV caches.
"""

from typing import Any

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn
from transformers import PreTrainedConfig, Qwen2Config
from typing_extensions import override

from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.base.validation import StrictModel, refuse_options
from vllm_loop_plugin.families.ouro_reference import OuroReference
from vllm_loop_plugin.loop.between import NormBetweenPasses
from vllm_loop_plugin.loop.family import Family, UpstreamModel
from vllm_loop_plugin.loop.fused.llama import FusedLlama
from vllm_loop_plugin.loop.plan import Between, Plan, check_passes

ARCHITECTURE = "OuroForCausalLM"


class OuroConfig(Qwen2Config):
    model_type = "ouro"


class Depth(StrictModel):
    """The config's keys that say how many passes run, and which one's output is used."""

    total_ut_steps: int = Field(4, description="the number of passes, an integer")
    early_exit_step: int | None = Field(None, description="the index of a pass, or null")
    early_exit_threshold: float | None = Field(1.0, ge=0, description="a probability, or null")

    @field_validator("total_ut_steps")
    @classmethod
    def _fits_a_plan(cls, passes: int, info: Any) -> int:
        return check_passes(passes, info.context["num_layers"], info.context["num_layers"])

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Depth":
        return cls.of_attributes(config, num_layers=config.num_hidden_layers)

    @property
    def fixed_passes(self) -> int | None:
        """The passes up to `early_exit_step`, which outranks the gate if it names a pass."""
        step = self.early_exit_step
        return step + 1 if step is not None and 0 <= step < self.total_ut_steps else None

    @property
    def gate_threshold(self) -> float | None:
        """None if every token leaves after the same pass."""
        threshold = self.early_exit_threshold
        is_fixed = self.fixed_passes or self.total_ut_steps == 1
        return None if is_fixed or threshold is None or threshold >= 1 else threshold


class OuroLayer(nn.Module):
    """A Llama layer that also normalizes each sublayer's output, before the residual addition."""

    def __init__(self, llama_layer: Any, config: PreTrainedConfig) -> None:
        from vllm.model_executor.layers.layernorm import RMSNorm

        super().__init__()
        self.self_attn, self.mlp = llama_layer.self_attn, llama_layer.mlp
        self.input_layernorm = llama_layer.input_layernorm
        self.post_attention_layernorm = llama_layer.post_attention_layernorm
        self.input_layernorm_2 = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm_2 = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            x, residual = self.input_layernorm(hidden_states), hidden_states
        else:
            x, residual = self.input_layernorm(hidden_states, residual)
        x = self.input_layernorm_2(self.self_attn(positions=positions, hidden_states=x))
        x, residual = self.post_attention_layernorm(x, residual)
        return self.post_attention_layernorm_2(self.mlp(x)), residual


class OuroModel(FusedLlama):
    output_norms = ("input_layernorm_2", "post_attention_layernorm_2")

    def adapt_stored_layers(self, decoder: Any, vllm_config: VllmConfig) -> None:
        config = vllm_config.model_config.hf_config
        for index, layer in enumerate(decoder.layers):
            decoder.layers[index] = OuroLayer(layer, config)
        # In BF16, the probability of having left can round up to 1, and a token leaves too early.
        decoder.early_exit_gate = nn.Linear(config.hidden_size, 1, dtype=torch.float32)
        decoder.early_exit_gate.requires_grad_(False)
        self._threshold = Depth.of(config).gate_threshold
        if self._threshold is not None:  # the decoder then also returns these steps' inputs
            between = (i for i, step in enumerate(self.plan.steps) if isinstance(step, Between))
            decoder.aux_hidden_state_layers = tuple(between)

    def between_passes(self, decoder: Any) -> nn.Module:
        return NormBetweenPasses(decoder.norm)

    def can_resume_after(self, passes: int) -> bool:
        return self._threshold is None or passes == 1  # the gate reads every pass's output

    def output_of_passes(self, outputs: list[Tensor]) -> Tensor:
        if self._threshold is None:
            return outputs[-1]
        states = torch.stack(outputs)  # [passes, tokens, hidden]
        stays = 1 - self.model.early_exit_gate(states[:-1].float()).sigmoid()
        # The probability of having left only grows, so this counts the passes before the exit.
        exit_pass = (1 - stays.cumprod(0) < self._threshold).sum(0, keepdim=True)
        if self.pass_control.is_on:  # a request's last pass takes the tokens that have not left
            depths = self.pass_control.token_depths[: states.shape[1]]
            exit_pass = exit_pass.where(exit_pass < depths - 1, len(outputs) - 1)
        return states.take_along_dim(exit_pass, dim=0)[0]


class Ouro(Family):
    title = "Ouro"
    architectures = {ARCHITECTURE: UpstreamModel("LlamaForCausalLM")}
    mixins = (OuroModel,)
    config_class = OuroConfig
    reference_type = "qwen2"
    settings = dict.fromkeys(Depth.model_fields, ())

    @override
    def complete_config(self, config: PreTrainedConfig, stored: dict[str, Any]) -> None:
        self.name_class(config, ARCHITECTURE)
        refuse_options(self.title, config, {"hidden_act": "silu"})
        Depth.of(config)

    @override
    def plan(self, config: PreTrainedConfig) -> Plan:
        depth, layers = Depth.of(config), range(config.num_hidden_layers)
        # No token reads the passes after a fixed exit, so they need not run.
        passes = depth.fixed_passes or depth.total_ut_steps
        return Plan(len(layers), (layers,) * passes, runs_between_passes=True)

    @override
    def reference(self, config: PreTrainedConfig) -> OuroReference:
        return OuroReference(config, self.plan(config), Depth.of(config).gate_threshold)
