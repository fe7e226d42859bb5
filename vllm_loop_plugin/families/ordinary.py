"""Any decoder that vLLM serves, looped by the `loop_settings` of its config or `--hf-overrides`.

`architectures` becomes the model's own name, followed by `LOOPED`. So vLLM makes every choice that
it would make for the unlooped model, and the loop is added to whichever class it resolves.
"""

import pkgutil
from typing import Any

from transformers import PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.base import patches, registry
from vllm_loop_plugin.base.compat import ModelConfig, VllmConfig
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.base.validation import short_repr
from vllm_loop_plugin.loop import LOOPED
from vllm_loop_plugin.loop.config_json import (
    MISTRAL_PARAMS_TYPE,
    read_mistral_params,
    with_stored_keys,
)
from vllm_loop_plugin.loop.family import REGISTERED, Family
from vllm_loop_plugin.loop.plan import RANGE_KEYS

# The plugin's classes that a loop is built on in place of vLLM's, by the name of vLLM's class.
_OWN_CLASSES = {"MiniCPM3ForCausalLM": "vllm_loop_plugin.minicpm3.model:MiniCPM3"}
_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


class OrdinaryDecoders(Family):
    title = "looped decoders"
    architectures = {}  # it has no class until vLLM has resolved one
    model_impls = ("auto", "vllm", "transformers")
    has_stages = True

    @override
    def register(self) -> None:
        import vllm.config

        from vllm_loop_plugin.loop.engine_config import LoopedEngineConfig

        def check_engine(upstream: Any, config: VllmConfig) -> None:
            model = config.model_config
            if model is not None and LOOPED in model.architectures and not model.config_updated:
                LoopedEngineConfig.verify_and_update_config(config)
            upstream(config)

        patches.wrap(type(vllm.ModelRegistry), "resolve_model_cls", _resolve_with_the_loop)
        patches.wrap(vllm.config.VllmConfig, "try_verify_and_update_config", check_engine)
        registry.ARCHITECTURES.add(LOOPED)
        REGISTERED[LOOPED] = self

    @override
    def claims(self, config: PreTrainedConfig) -> bool:
        has_plan = getattr(config, "loop_settings", None) is not None
        return has_plan or LOOPED in (config.architectures or ())

    @override
    def select(self, model_config: ModelConfig) -> None:
        config = model_config.hf_config
        if config.model_type == MISTRAL_PARAMS_TYPE and not _unlooped(config.architectures):
            config.architectures = read_mistral_params(model_config).architectures
        super().select(model_config)

    @override
    def complete_config(self, config: PreTrainedConfig, stored: dict[str, Any]) -> None:
        given = getattr(config, "loop_settings", None)
        if given is None:
            raise ValueError(
                f"{LOOPED} needs loop_settings. Add it to --hf-overrides or config.json, like "
                '"loop_settings": {"start": 12, "end": 18, "eval_count": 2}.'
            )
        named = _unlooped(config.architectures) or _unlooped(stored.get("architectures"))
        config.architectures = [*(named or [_architecture_of_type(config)]), LOOPED]
        if not getattr(config.get_text_config(), "num_hidden_layers", None):
            raise ValueError(
                f"This {config.model_type} model cannot be looped: its config has no "
                "num_hidden_layers. Remove loop_settings."
            )
        if isinstance(given, dict) and "slices" not in given:
            config.loop_settings = with_stored_keys(given, stored.get("loop_settings"), RANGE_KEYS)
        self.plan(config)  # validates it

    @override
    def verify(self, model_config: ModelConfig) -> None:
        from vllm.model_executor.model_loader import get_model_cls

        from vllm_loop_plugin.loop.model import LoopedModel

        names = model_config.architectures
        if model_config.runner_type == "pooling" and not names[0].endswith(_GENERATIVE):
            raise ValueError(
                f"architectures is {short_repr(_unlooped(names))}, which is no language model. "
                "Name the model's class for text generation, or remove loop_settings."
            )
        if not issubclass(get_model_cls(model_config), LoopedModel):
            fault = f"vLLM resolved it to {model_config.architecture} without the plugin's loop"
            raise BrokenContractError(fault)


def _unlooped(architectures: object) -> list[str]:
    names = architectures if isinstance(architectures, list) else []
    return [name for name in names if name != LOOPED]


def _architecture_of_type(config: PreTrainedConfig) -> str:
    """For a config.json that names only `LOOPED`."""
    from transformers.models.auto import modeling_auto

    tables = [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    if config.get_text_config() is not config:
        tables.insert(0, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    remote = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM", "")
    names = (*(table.get(config.model_type) for table in tables), remote.rpartition(".")[2])
    if name := next(filter(None, names), None):
        return name
    raise ValueError(
        f"model_type is {config.model_type!r}, which does not tell the model's class. Add the "
        f"class's name to architectures, after {LOOPED}."
    )


def _resolve_with_the_loop(
    upstream: Any, models: Any, architectures: Any, model_config: ModelConfig
) -> tuple[type, str]:
    model_class, name = upstream(models, architectures, model_config)
    if LOOPED not in model_config.architectures:
        return model_class, name
    from vllm_loop_plugin.loop.classes import with_loop

    if own := _OWN_CLASSES.get(model_class.__name__):
        model_class = pkgutil.resolve_name(own)
    return with_loop(model_class), name
