"""Nanbeige4.2: all layers of a Llama run `num_loops` times, with the final norm after each pass."""

from typing import Any

from pydantic import Field, field_validator
from torch import nn
from transformers import LlamaConfig, PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.base.validation import StrictModel, refuse_options
from vllm_loop_plugin.loop.between import NormBetweenPasses
from vllm_loop_plugin.loop.family import Family, UpstreamModel
from vllm_loop_plugin.loop.fused.llama import FusedLlama
from vllm_loop_plugin.loop.plan import Plan, check_passes
from vllm_loop_plugin.loop.reference import NormedPasses

ARCHITECTURE = "NanbeigeForCausalLM"
# The publisher's code has these too. Each changes the computation, and no checkpoint uses one.
_NOT_BUILT = (
    "enable_double_loop_split",
    "loop_share_kv",
    "enable_hyper_connection",
    "enable_mhc",
    "enable_depth_attention",
    "emb_neighbor_num",
    "qk_layernorm",
)


class NanbeigeConfig(LlamaConfig):
    model_type = "nanbeige"


class Depth(StrictModel):
    num_loops: int = Field(1, description="the number of passes, an integer")
    loop_loss_weights: list[float] | None = Field(None, description="a list of numbers, or null")
    skip_loop_final_norm: bool = Field(False, description="true or false")

    @field_validator("num_loops", "loop_loss_weights")
    @classmethod
    def _fits_a_plan(cls, value: Any, info: Any) -> Any:
        passes = value if info.field_name == "num_loops" else 1 + len(value or ())
        check_passes(passes, info.context["num_layers"], info.context["num_layers"])
        return value

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Depth":
        return cls.of_attributes(config, num_layers=config.num_hidden_layers)

    @property
    def passes(self) -> int:
        """Training weighs each pass but the last, and such a list outranks `num_loops`."""
        return 1 + len(self.loop_loss_weights) if self.loop_loss_weights else self.num_loops


class NanbeigeModel(FusedLlama):
    def between_passes(self, decoder: Any) -> nn.Module:
        return NormBetweenPasses(decoder.norm)


class Nanbeige(Family):
    title = "Nanbeige4.2"
    architectures = {ARCHITECTURE: UpstreamModel("LlamaForCausalLM")}
    mixins = (NanbeigeModel,)
    config_class = NanbeigeConfig
    reference_type = "llama"
    settings = dict.fromkeys((*Depth.model_fields, *_NOT_BUILT), ())

    @override
    def complete_config(self, config: PreTrainedConfig, stored: dict[str, Any]) -> None:
        self.name_class(config, ARCHITECTURE)
        off = dict.fromkeys(_NOT_BUILT, False) | {"num_physical_layers": config.num_hidden_layers}
        refuse_options(self.title, config, off | {"hidden_act": "silu"})
        Depth.of(config)

    @override
    def select(self, model_config: ModelConfig) -> None:
        super().select(model_config)
        depth, overrides = Depth.of(model_config.hf_config), model_config.hf_overrides
        is_asked_for = isinstance(overrides, dict) and "num_loops" in overrides
        if is_asked_for and depth.num_loops != depth.passes:
            raise ValueError(
                f"num_loops is {depth.num_loops}, but loop_loss_weights outranks it and asks for "
                f'{depth.passes} passes. Add "loop_loss_weights": [] to --hf-overrides.'
            )

    @override
    def plan(self, config: PreTrainedConfig) -> Plan:
        depth, layers = Depth.of(config), range(config.num_hidden_layers)
        return Plan(len(layers), (layers,) * depth.passes, not depth.skip_loop_final_norm)

    @override
    def reference(self, config: PreTrainedConfig) -> NormedPasses:
        return NormedPasses(config, self.plan(config))
