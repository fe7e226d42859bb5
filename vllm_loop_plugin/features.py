"""The tables of looped families and of other features, and how a model's config meets them."""

import functools
import pkgutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from vllm_loop_plugin.base import compat, patches, registry
from vllm_loop_plugin.base.compat import ModelConfig
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.checkpoint.diagnose import NO_VOCABULARY, has_vocabulary
from vllm_loop_plugin.loop.config_json import take_plan_from_config_json
from vllm_loop_plugin.loop.family import Family
from vllm_loop_plugin.loop.metrics import count_visits_in_metrics
from vllm_loop_plugin.loop.overrides import refuse_stray_settings
from vllm_loop_plugin.loop.prometheus import add_loop_metrics
from vllm_loop_plugin.loop.requests import check_loop_settings_in_requests

# A model belongs to the first family that claims its config.
FAMILIES = (
    "families.sensenova.family:SenseNova",
    "families.ouro:Ouro",
    "families.nanbeige:Nanbeige",
    "families.raven.family:Raven",
    "families.ordinary:OrdinaryDecoders",
)
# They select in this order: the quantization methods need to know which class was chosen.
FEATURES = (
    "loop.export_format:Exports",
    "loop.draft.feature:LoopDraft",
    "minicpm3.feature:LatentMiniCPM3",
    "speech.feature:Speech",
    "quantization.fp4.feature:LoopFp4",
    "quantization.svdquant.feature:Nunchaku",
)

logger = compat.get_logger(__name__)
_not_imported: list[str] = []  # entries of the tables, which then cannot say who needs them


@functools.cache
def _load(table: tuple[str, ...]) -> list[Any]:
    features = []
    for path in table:
        try:
            features.append(pkgutil.resolve_name(f"{__package__}.{path}")())
        except Exception as error:  # raising here would stop every model, also vLLM's own
            _not_imported.append(path)
            logger.warning("vllm-loop-plugin cannot import %s: %r", path, error)
    return features


def families() -> list[Family]:
    return _load(FAMILIES)


def all_features() -> list[Feature]:
    return [*families(), *_load(FEATURES)]


def family_of(hf_config: PreTrainedConfig) -> Family | None:
    """Returns None for a model that is not looped."""
    return next((family for family in families() if family.claims(hf_config)), None)


def register_all() -> None:
    # This patch cannot fail, and refuses a looped model if the patch below does not fire.
    patches.after_model_resolution(_verify)
    for feature in all_features():
        try:
            patches.before_model_resolution(_select)  # every feature depends on it
            patches.before_front_end(_prepare_front_end)  # its config may be another process's
            feature.register()
            feature.fault = None
        except Exception as error:  # raising here would stop every model, also vLLM's own
            name, feature.fault = type(feature).__name__, repr(error)
            logger.warning_once("vllm-loop-plugin cannot add %s: %s", name, feature.fault)
    count_visits_in_metrics()


def _features_for(model_config: ModelConfig) -> list[Feature]:
    return [*filter(None, [family_of(model_config.hf_config)]), *_load(FEATURES)]


def _is_needed(feature: Feature, model_config: ModelConfig) -> bool:
    """Raises if the model needs a feature that could not be registered."""
    is_needed = feature.is_asked_for(model_config)
    if is_needed and feature.fault:
        raise BrokenContractError(feature.fault)
    return is_needed


def _select(model_config: ModelConfig) -> None:
    """Lets each feature that a model needs complete its config, and name the class to run it."""
    config, overrides = model_config.hf_config, model_config.hf_overrides
    take_plan_from_config_json(model_config)
    refuse_stray_settings(config, overrides, family_of(config))
    is_ours = False
    for feature in _features_for(model_config):
        if _is_needed(feature, model_config):
            feature.select(model_config)
            is_ours = True
    if is_ours and model_config.runner != "draft":  # a draft uses the target's tokenizer and head
        from vllm_loop_plugin.checkpoint.tied_head import untie_stored_head

        compat.warn_if_vllm_is_untested()
        untie_stored_head(model_config)


def _verify(model_config: ModelConfig) -> None:
    """Proves that `_select` ran. If it did not, a looped model would run without its loop."""
    config = model_config.hf_config
    is_unclaimed = getattr(config, "loop_settings", None) is not None and not family_of(config)
    is_quantized = model_config.quantization and registry.names_our_class(config)
    for package, is_needed in {"families.": is_unclaimed, "quantization.": is_quantized}.items():
        if is_needed and any(path.startswith(package) for path in _not_imported):
            raise BrokenContractError(f"the plugin could not import {', '.join(_not_imported)}")
    for feature in _features_for(model_config):
        if feature.fault:
            _is_needed(feature, model_config)
        feature.verify(model_config)
    if registry.is_ours(model_config):
        _refuse_empty_vocabulary(model_config)
        _prepare_front_end(model_config)


def _prepare_front_end(model_config: ModelConfig) -> None:
    if registry.is_ours(model_config):
        check_loop_settings_in_requests()
        add_loop_metrics()


def _refuse_empty_vocabulary(model_config: ModelConfig) -> None:
    """Other faults of a tokenizer stop the start by themselves, and `inspect` names their cause."""
    from vllm.tokenizers import cached_tokenizer_from_config

    name = model_config.tokenizer
    reads_text = not model_config.skip_tokenizer_init and model_config.runner != "draft"
    may_be_empty = reads_text and not Path(name, "tokenizer.json").is_file()
    if may_be_empty and not has_vocabulary(cached_tokenizer_from_config(model_config)):
        raise ValueError(NO_VOCABULARY.format(name))
