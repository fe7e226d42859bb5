"""SenseNova-Loop as the engine and the commands see it."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.compat import ModelConfig, VllmConfig
from vllm_loop_plugin.base.validation import invalid, short_repr
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.families.sensenova import ARCHITECTURES, MTP, UPSTREAM, UPSTREAM_MTP
from vllm_loop_plugin.families.sensenova.config import (
    LoopSettings,
    RouterSettings,
    SenseNovaLoopConfig,
    check_layer_types,
    embedding_group_size,
)
from vllm_loop_plugin.families.sensenova.draft_head import note_the_users_setting
from vllm_loop_plugin.families.sensenova.drafts import prepare_draft
from vllm_loop_plugin.loop import LOOPED
from vllm_loop_plugin.loop.config_json import read_config_json, with_stored_keys
from vllm_loop_plugin.loop.family import Family, UpstreamModel
from vllm_loop_plugin.loop.reference import Reference
from vllm_loop_plugin.quantization.exclusions import exclude_unquantized_layers, quant_method

logger = compat.get_logger(__name__)

_MTP_TYPE = "qwen3_5_mtp"  # vLLM gives it to a draft whose config says "qwen3_5"


class SenseNova(Family):
    title = "SenseNova-Loop"
    architectures = dict.fromkeys(ARCHITECTURES, UpstreamModel(UPSTREAM))
    config_class = SenseNovaLoopConfig
    reference_type = "qwen3_5"
    settings = {
        "mhc": tuple(RouterSettings.model_fields),
        "loop_settings": (*LoopSettings.model_fields, "slices"),
    }
    has_stages = True
    draft_methods = ("mtp", "dflash", "ngram")
    draft_architectures = {MTP: f"{__package__}.mtp:{MTP}"}
    unused_modules = ("loop_gate",)
    unexpected_tensors = {".mhc_": "a router that mhc does not use"}

    @override
    def model_class(self, architecture: str) -> str:
        return f"{__package__}.model:{ARCHITECTURES[0]}"

    @override
    def claims(self, config: PreTrainedConfig) -> bool:
        # Another looped model with `mhc` is claimed only to be refused: it would lose its routers.
        has_own_parts = getattr(config, "mhc", None) is not None or config.model_type == _MTP_TYPE
        has_plan = getattr(config, "loop_settings", None) is not None
        return super().claims(config) or (has_plan and has_own_parts)

    @override
    def select(self, model_config: ModelConfig) -> None:
        if model_config.runner != "draft":
            _refuse_gguf(model_config)
            note_the_users_setting()
            if callable(model_config.hf_overrides):
                _drop_stale_counts(model_config.hf_config, read_config_json(model_config))
        super().select(model_config)

    @override
    def complete_config(self, config: PreTrainedConfig, stored: dict[str, Any]) -> None:
        if not super().claims(config):
            mhc = getattr(config, "mhc", None)
            raise invalid("mhc", mhc, f"But only {ARCHITECTURES[0]} has routers. Remove mhc.")
        if config.model_type not in (SenseNovaLoopConfig.model_type, self.reference_type):
            raise ValueError(
                f"model_type is {config.model_type!r}, which {ARCHITECTURES[0]} cannot run. "
                f"To loop an ordinary model, set architectures to [{LOOPED!r}]."
            )
        names = [name for name in config.architectures or () if name in ARCHITECTURES]
        allowed = (*ARCHITECTURES, UPSTREAM) if names else ARCHITECTURES
        self.name_class(config, (names or ARCHITECTURES)[0], *allowed)
        check_layer_types(config.text_config)
        config.loop_settings = LoopSettings.complete(config, stored.get("loop_settings"))
        if isinstance(getattr(config, "mhc", None), dict):
            config.mhc = with_stored_keys(config.mhc, stored.get("mhc"), self.settings["mhc"])
        RouterSettings.of(config)
        embedding_group_size(config)
        config.image_token_index = config.image_token_id  # vLLM 0.32's drafter reads this name
        for name in self.settings:
            _warn_of_changes(name, getattr(config, name, None), stored.get(name))

    @override
    def complete_draft_config(self, config: PreTrainedConfig) -> None:
        """Makes the config describe the checkpoint's MTP head, as vLLM does for Qwen3.5."""
        if not super().claims(config) and config.model_type != _MTP_TYPE:
            super().complete_draft_config(config)
        config.model_type, config.architectures = _MTP_TYPE, [MTP, UPSTREAM_MTP]
        config.n_predict = config.text_config.mtp_num_hidden_layers = 1

    @override
    def stage_boundaries(self, config: PreTrainedConfig) -> list[int]:
        """A stage hands on one residual stream, so the routed layers stay together."""
        routers = RouterSettings.of(config)
        routed = routers.layers[1:] if routers else ()
        return [layer for layer in super().stage_boundaries(config) if layer not in routed]

    @override
    def configure_engine(self, vllm_config: VllmConfig) -> None:
        config = vllm_config.model_config.hf_config
        # The published exclusion lists shorten layer names. vLLM's AWQ and FP8 need them in full.
        if quant_method(config) in ("awq", "fp8"):
            exclude_unquantized_layers(config, Checkpoint.of(vllm_config.model_config).tensors)
        if vllm_config.speculative_config is not None:
            prepare_draft(vllm_config, self.plan(config))

    @override
    def reference(self, config: PreTrainedConfig) -> Reference:
        from vllm_loop_plugin.families.sensenova.reference_layer import SenseNovaReference

        return SenseNovaReference(config, self.plan(config))

    @override
    def details(self, config: PreTrainedConfig) -> dict[str, Any]:
        routers = RouterSettings.of(config)
        return {"routed_layers": list(routers.layers) if routers else []}

    @override
    def kernel_checks(self, device: Any) -> list[Any]:
        from vllm_loop_plugin.families.sensenova.doctor import checks

        return checks(device)


def _drop_stale_counts(config: PreTrainedConfig, stored: dict[str, Any]) -> None:
    """A function in `hf_overrides` edits the file's settings, and leaves their `counts` behind."""
    given, trained = getattr(config, "loop_settings", None), stored.get("loop_settings")
    if isinstance(given, dict) and isinstance(trained, dict) and given != trained:
        is_stale = given.get("counts") == trained.get("counts")
        config.loop_settings = {k: v for k, v in given.items() if k != "counts" or not is_stale}


def _warn_of_changes(name: str, settings: object, trained: object) -> None:
    if isinstance(settings, dict) and isinstance(trained, dict):
        for key, value in settings.items():
            if trained.get(key, value) != value:
                message = "%s.%s is %s, but the model was trained for %s. Expect worse answers."
                logger.warning(message, name, key, value, short_repr(trained[key]))


def _refuse_gguf(model_config: ModelConfig) -> None:
    files = Checkpoint.of(model_config).files
    kinds = {Path(name).suffix for name in (model_config.model, *files)}
    if model_config.quantization == "gguf" or (".gguf" in kinds and ".safetensors" not in kinds):
        raise ValueError(
            f"{model_config.model} is to be read as GGUF, whose layers are numbered by visit and "
            "which vLLM cannot load. Use the AWQ checkpoint or an NVFP4 one instead."
        )
