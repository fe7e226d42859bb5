"""Decides whether a model is ours, checks its config, and names the class that runs it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.base.tuned_paths import first_reason, warn_of_path_off
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.checkpoint.tied_head import untie_stored_head
from vllm_loop_plugin.checkpoint.tokenizer_files import (
    NO_VOCABULARY,
    check_tokenizer,
    has_vocabulary,
)
from vllm_loop_plugin.families.sensenova.drafts import select_mtp
from vllm_loop_plugin.loop import config as loop_config
from vllm_loop_plugin.loop.family import (
    ARCHITECTURES,
    GPT_OSS,
    GPT_OSS_BASE,
    MINICPM3,
    MINICPM3_BASE,
    MISTRAL_PARAMS_TYPE,
    MTP,
)
from vllm_loop_plugin.loop.ours import is_ours
from vllm_loop_plugin.loop.overrides import refuse_stray_keys
from vllm_loop_plugin.loop.requests import refuse_loop_settings_in_requests
from vllm_loop_plugin.quantization import LOOP_FP4
from vllm_loop_plugin.quantization.exclusions import quant_method
from vllm_loop_plugin.quantization.fp4.config import select_loop_fp4
from vllm_loop_plugin.quantization.registry import METHODS
from vllm_loop_plugin.speech.config import TALKER

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def select_model(model_config: "ModelConfig") -> None:
    """Leave `architectures` as [our class, the stock class], and `loop_settings` complete.

    vLLM resolves the first name. The second keeps defaults that it picks by name, such as
    the kind of CUDA graph.
    """
    config = model_config.hf_config
    overrides = model_config.hf_overrides if isinstance(model_config.hf_overrides, dict) else {}
    asked = set(config.architectures or ())
    _take_plan_from_config_json(model_config)
    is_looped = loop_config.asks_for_a_loop(config, overrides)
    is_sensenova = loop_config.is_sensenova(config)
    is_our_minicpm3 = asked == {MINICPM3_BASE} and _why_stock_minicpm3(model_config) is None
    has_our_class = is_looped or is_our_minicpm3 or TALKER in asked
    select_loop_fp4(model_config, by_default=has_our_class)
    if has_our_class or {model_config.quantization, quant_method(config)} & METHODS.keys():
        compat.warn_if_vllm_is_untested()
        if model_config.runner != "draft":  # which has the target's tokenizer and tables
            _check_tokenizer(model_config)
            untie_stored_head(model_config)
    if not is_looped:
        if asked == {GPT_OSS_BASE} and model_config.quantization == LOOP_FP4:
            config.architectures = [GPT_OSS, GPT_OSS_BASE]
        elif is_our_minicpm3:
            config.architectures = [MINICPM3, MINICPM3_BASE]
        return

    if model_config.model_impl not in ("auto", "vllm"):
        raise ValueError(
            f"--model-impl is {model_config.model_impl!r}, which would run this model without "
            "its loop. Remove the flag, or set it to 'vllm'."
        )
    if model_config.runner == "draft":
        if not is_sensenova and config.model_type != "qwen3_5_mtp":
            raise ValueError(
                "--speculative-config takes its draft from a looped model, which has not been "
                'tested. Remove the flag, or use "method": "ngram".'
            )
        select_mtp(config)
        return
    stored = _config_json(model_config)
    if is_sensenova:
        _refuse_gguf(model_config)
        if callable(model_config.hf_overrides):  # it edits the file's settings, `counts` and all
            loop_config.drop_stale_counts(config, stored)
    loop_config.complete_config(config, stored)


def _config_json(model_config: "ModelConfig") -> dict[str, Any]:
    source = model_config.hf_config_path or model_config.model
    revision = None if model_config.hf_config_path else model_config.revision
    return get_hf_file_to_dict("config.json", source, revision) or {}


def _take_plan_from_config_json(model_config: "ModelConfig") -> None:
    """vLLM reads a Mistral checkpoint's params.json, and then passes over its config.json."""
    config = model_config.hf_config
    if config.model_type == MISTRAL_PARAMS_TYPE and not hasattr(config, "loop_settings"):
        stored = _config_json(model_config)
        refuse_stray_keys(stored)
        if "loop_settings" in stored:
            config.loop_settings = stored["loop_settings"]


def check_selection(model_config: "ModelConfig") -> None:
    """Proves that `select_model` ran, and that vLLM took the class that it named.

    If not, a looped model would run on its stock class, unlooped.
    """
    resolved = model_config.architecture
    fault = f"vLLM resolved it to {resolved} without the plugin's choice of class"
    if model_config.architectures == [MINICPM3_BASE] and model_config.runner != "draft":
        warn_of_path_off("latent cache", _why_stock_minicpm3(model_config) or fault)
    if loop_config.asks_for_a_loop(model_config.hf_config, overrides={}):
        is_complete = len(model_config.architectures) == 2  # the stock class was added
        if not is_complete or resolved not in (*ARCHITECTURES, MTP):
            raise BrokenContractError(fault)
    if is_ours(model_config):
        _refuse_empty_vocabulary(model_config)
        refuse_loop_settings_in_requests()


def _check_tokenizer(model_config: "ModelConfig") -> None:
    folder = Path(model_config.tokenizer)
    if not model_config.skip_tokenizer_init and folder.is_dir():
        check_tokenizer(folder, model_config.tokenizer_mode)


def _refuse_empty_vocabulary(model_config: "ModelConfig") -> None:
    """Without its files, transformers builds a tokenizer of special tokens that drops all text."""
    from vllm.tokenizers import cached_tokenizer_from_config

    name = model_config.tokenizer
    if model_config.skip_tokenizer_init or model_config.runner == "draft" or has_vocabulary(name):
        return
    try:  # a Hub repository, or files of a kind that we do not know
        tokenizer = cached_tokenizer_from_config(model_config)
    except Exception as error:
        if not Path(name).is_dir():
            raise
        raise ValueError(NO_VOCABULARY.format(name)) from error
    special = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
    if len(tokenizer.get_vocab().keys() - special) < 2:
        raise ValueError(NO_VOCABULARY.format(name))


def _is_platform_served() -> bool:
    return current_platform.is_cuda() or current_platform.is_cpu()


def _why_stock_minicpm3(model_config: "ModelConfig") -> str | None:
    """Nobody asked for ours, so in any doubt stock's model stays."""
    return first_reason(
        (not _is_platform_served(), "this platform has no back end for it"),
        (model_config.model_impl not in ("auto", "vllm"), "--model-impl names another model"),
        (model_config.runner == "draft", "the model is a draft"),
        (getattr(model_config.hf_config, "num_experts", 0), "the model has experts"),
        (envs.VLLM_MLA_DISABLE, "VLLM_MLA_DISABLE is set"),
    )


def _refuse_gguf(model_config: "ModelConfig") -> None:
    files = Checkpoint.of(model_config).files
    kinds = {Path(name).suffix for name in (model_config.model, *files)}
    if model_config.quantization == "gguf" or (".gguf" in kinds and ".safetensors" not in kinds):
        raise ValueError(
            f"{model_config.model} is to be read as GGUF, whose layers are numbered by visit and "
            "which vLLM cannot load. Use the AWQ checkpoint or an NVFP4 one instead."
        )
