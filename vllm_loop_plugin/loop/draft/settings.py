"""Reads `--speculative-config '{"method": "loop", ...}'`, and refuses what would be wrong."""

from typing import Any

from pydantic import Field, field_validator

from vllm_loop_plugin.base.compat import ModelConfig, VllmConfig
from vllm_loop_plugin.base.validation import StrictModel, refuse_flags
from vllm_loop_plugin.loop.depth.support import NO_SINGLE_RANGE
from vllm_loop_plugin.loop.family import looped_family

NAME = 'the "loop" method of --speculative-config'
_OF_OTHER_DRAFTS = ("model", "quantization", "attention_backend", "kv_cache_dtype", "moe_backend")


class DraftOptions(StrictModel):
    draft_passes: int = Field(1, description="the number of passes that draft, an integer")

    @field_validator("draft_passes")
    @classmethod
    def _leaves_a_pass(cls, draft_passes: int, info: Any) -> int:
        passes = info.context["passes"]
        if not 1 <= draft_passes < passes:
            raise ValueError(
                f"Set it to an integer from 1 to {passes - 1}: the model runs {passes}"
            )
        return draft_passes

    @classmethod
    def of(cls, given: object, model_config: ModelConfig) -> "DraftOptions":
        return cls.parse("--speculative-config", given or {}, passes=_passes_of(model_config))


def _passes_of(model_config: ModelConfig) -> int:
    """Raises for a model that cannot draft for itself."""
    family = looped_family(model_config.hf_config)
    loop = family.plan(model_config.hf_config).loop if family else None
    if model_config.is_hybrid or model_config.is_attention_free:
        why_not = "rejected tokens would stay in its recurrent layers' states"
    elif family and loop is None:
        why_not = NO_SINGLE_RANGE
    elif loop is None or loop.passes == 1:
        why_not = "it does not repeat any layer"
    elif model_config.uses_mrope:
        why_not = "its positions have several dimensions (M-RoPE)"
    else:
        return loop.passes
    other = family.draft_methods[0] if family else "ngram"
    named = "its MTP head, with " * (other == "mtp")
    raise ValueError(
        f'This model cannot use {NAME}: {why_not}. Remove the flag, or use {named}"method": '
        f'"{other}".'
    )


def refuse_with_the_draft(vllm_config: VllmConfig) -> None:
    parallel, speculation = vllm_config.parallel_config, vllm_config.speculative_config
    remedy = "Remove one of the two."
    flags = [
        (
            vllm_config.lora_config,
            "--enable-lora",
            f"the draft would run without adapters. {remedy}",
        ),
        (
            parallel.decode_context_parallel_size > 1,
            "--decode-context-parallel-size",
            f"it has not been tested. {remedy}",
        ),
        (parallel.enable_eplb, "--enable-eplb", f"it has not been tested. {remedy}"),
    ]
    is_the_target = "the draft is the served model's first passes. Remove the key."
    flags += [(getattr(speculation, key), f'"{key}"', is_the_target) for key in _OF_OTHER_DRAFTS]
    refuse_flags(NAME, flags)
