"""Finds a checkpoint's quantization config, and whether `loop_fp4` reads it. Needs no vLLM."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from vllm_loop_plugin.base.validation import json_object
from vllm_loop_plugin.quantization.fp4.producers import modelopt
from vllm_loop_plugin.quantization.fp4.producers.dialects import Dialect, read_dialect
from vllm_loop_plugin.quantization.fp4.producers.experts_only import DEEPSEEK_V4_METHOD, ExpertsOnly

MODELOPT_FILE = "hf_quant_config.json"


def stored_quantization(
    config: PreTrainedConfig, read_json: Callable[[str], dict[str, Any] | None]
) -> dict[str, Any]:
    """Empty for an unquantized model. `read_json` reads a file of the checkpoint, if present."""
    given = (
        getattr(config, "quantization_config", None)
        or getattr(config.get_text_config(), "quantization_config", None)
        or getattr(config, "compression_config", None)
        or {}
    )
    stored = json_object("quantization_config", given)
    if modelopt.is_modelopt(stored):
        # vLLM would refuse W4A16_NVFP4 in the nested shape, before asking any method.
        stored = modelopt.flatten(stored)
        is_mixed = str(stored.get("quant_algo")).upper() == modelopt.MIXED
        if is_mixed and not stored.get("quantized_layers"):
            beside = modelopt.flatten(read_json(MODELOPT_FILE) or {})
            stored["quantized_layers"] = beside.get("quantized_layers")
    if config.model_type == "deepseek_v4" and stored.get("quant_method") == "fp8":
        experts = getattr(config, "expert_dtype", "fp4")
        stored = stored | {"quant_method": DEEPSEEK_V4_METHOD, "expert_dtype": experts}
    return stored


def fp4_dialect(stored: dict[str, Any], model_type: str) -> Dialect | None:
    """None if `loop_fp4` reads no layer's format. Raises for an unsupported variant of FP4."""
    dialect = read_dialect(stored)
    if dialect is None or not dialect.has_fp4:
        return None
    if isinstance(dialect, ExpertsOnly) and model_type not in ("gpt_oss", "deepseek_v4"):
        return None
    dialect.refuse_unsupported()
    return dialect
