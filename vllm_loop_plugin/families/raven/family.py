"""Huginn and the retrofitted models as the engine and the commands see them."""

from typing import Any

from transformers import PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.base import compat, patches
from vllm_loop_plugin.base.compat import ModelConfig, VllmConfig
from vllm_loop_plugin.base.validation import invalid, json_object, refuse_flags, refuse_options
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.families.raven import ARCHITECTURE
from vllm_loop_plugin.families.raven.config import (
    InitValues,
    Kind,
    RavenConfig,
    Sizes,
    add_vllms_keys,
    default_init_values,
)
from vllm_loop_plugin.loop.config_json import with_stored_keys
from vllm_loop_plugin.loop.family import Family, UpstreamModel
from vllm_loop_plugin.loop.plan import Plan
from vllm_loop_plugin.loop.reference import Reference

# As in all published checkpoints.
_ONLY_VALUES = {
    "bias": False,
    "injection_type": "linear",
    "block_class_name": "SandwichBlock",
    "norm_class_name": "RMSNorm_llama",
    "mlp_class_name": "GatedMLP",
    "nonlin_name": "SiLU",
    "test_time_noise": 0,
}
_ALL_PASSES = "Here every token runs all passes, each with its own cache. Remove it."
# Arguments of the publisher's `forward` and `generate`, which users may take for config keys.
_CALL_ARGUMENTS = {
    "num_steps": "Set mean_recurrence instead.",
    "init_scale": "Set init_values.std instead.",
    **dict.fromkeys(("continuous_compute", "criterion", "exit_threshold"), _ALL_PASSES),
    "cache_lookup_strategy": _ALL_PASSES,
}
_HUGINNS_END_TOKENS = (65505, 65508)


class Raven(Family):
    title = "Huginn"
    architectures = {ARCHITECTURE: UpstreamModel("LlamaForCausalLM")}
    config_class = RavenConfig
    reference_type = "llama"
    settings = {
        "mean_recurrence": (),
        "init_values": ("std", "embed_scale"),
        **dict.fromkeys(_CALL_ARGUMENTS, ()),
    }

    @override
    def model_class(self, architecture: str) -> str:
        return f"{__package__}.model:{ARCHITECTURE}"

    @override
    def select(self, model_config: ModelConfig) -> None:
        super().select(model_config)
        if model_config.hf_config.layer_kind != Kind.HUGINN:
            _stop_on_the_tokenizers_end_token()

    @override
    def read_checkpoint(self, config: PreTrainedConfig, checkpoint: Checkpoint) -> None:
        config.layer_kind = _kind_of(config, checkpoint).value

    @override
    def complete_config(self, config: PreTrainedConfig, stored: dict[str, Any]) -> None:
        self.name_class(config, ARCHITECTURE)
        refuse_options(self.title, config, _ONLY_VALUES)
        for key, remedy in _CALL_ARGUMENTS.items():
            if (
                (value := getattr(config, key, None)) is not None
                and value is not False
                and value != "full"
            ):
                raise invalid(key, value, remedy)
        add_vllms_keys(config, Kind(config.layer_kind), stored)
        given = json_object("init_values", getattr(config, "init_values", {}))
        values = with_stored_keys(given, stored.get("init_values"), self.settings["init_values"])
        config.init_values = default_init_values(config.hidden_size) | values
        InitValues.parse("init_values", config.init_values)

    @override
    def plan(self, config: PreTrainedConfig) -> Plan:
        return Sizes.of_attributes(config).plan()

    @override
    def reference(self, config: PreTrainedConfig) -> Reference:
        from vllm_loop_plugin.families.raven.reference import RavenReference

        return RavenReference(config, self.plan(config))

    @override
    def configure_engine(self, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        model, compilation = vllm_config.model_config, vllm_config.compilation_config
        needs_ids = model.enable_prompt_embeds and model.hf_config.init_values["std"] > 0
        remedy = (
            "each token's id seeds its initial state. Remove the flag, or start from zeros with "
            """--hf-overrides '{"init_values": {"std": 0}}'."""
        )
        ranks, inner = (
            vllm_config.parallel_config.tensor_parallel_size,
            model.hf_config.intermediate_size,
        )
        needs_compiler = compilation.cudagraph_mode == CUDAGraphMode.PIECEWISE
        flags = [
            (needs_ids, "--enable-prompt-embeds", remedy),
            (
                inner % ranks,
                f"--tensor-parallel-size {ranks}",
                f"its MLP has {inner} values. Use a size that divides that and the heads.",
            ),
            (
                needs_compiler,
                "cudagraph_mode PIECEWISE",
                "torch.compile does not split it. Use FULL, or remove the setting.",
            ),
        ]
        refuse_flags("this model", flags)
        # torch.compile would trace each of over a hundred visits.
        if compat.is_unset(compilation.mode):
            compilation.mode = CompilationMode.NONE
        if compat.is_unset(compilation.cudagraph_mode) and vllm_config.optimization_level > 0:
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def _kind_of(config: PreTrainedConfig, checkpoint: Checkpoint) -> Kind:
    """If no tensors can be listed, this is a guess, and the load refuses a wrong one."""
    if names := checkpoint.tensor_names():
        return Kind.of_tensors(names)
    guess = Kind.HUGINN if getattr(config, "qk_bias", True) else Kind.LLAMA
    return Kind(getattr(config, "layer_kind", guess))


def _stop_on_the_tokenizers_end_token() -> None:
    """A retrofit's configs keep Huginn's end tokens, which are ordinary ones in its vocabulary."""
    import vllm.config

    def without_huginns(upstream: Any, model_config: ModelConfig) -> dict[str, Any]:
        fields = dict(upstream(model_config))
        is_ours = ARCHITECTURE in model_config.architectures
        if is_ours and model_config.hf_config.layer_kind != Kind.HUGINN:
            ends = fields.pop("eos_token_id", None)
            ends = [ends] if isinstance(ends, int) else ends or []
            if kept := [token for token in ends if token not in _HUGINNS_END_TOKENS]:
                fields["eos_token_id"] = kept
        return fields

    patches.wrap(vllm.config.ModelConfig, "try_get_generation_config", without_huginns)
