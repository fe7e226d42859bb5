"""Makes `--enable-mfu-metrics` count what runs: every visit, and 4-bit weights."""

import copy
from typing import Any

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.base.registry import QUANTIZATION_METHODS, is_ours
from vllm_loop_plugin.loop.family import looped_family, plan_of


def count_visits_in_metrics() -> None:
    """If vLLM's estimator has changed, this refuses the flag, and only for the plugin's models."""
    try:
        _patch_estimates()
    except (ImportError, AttributeError) as error:
        _refuse_the_flag(f"its estimates of utilisation have changed ({error})")


def _refuse_the_flag(fault: str) -> None:
    import vllm.config

    def check(upstream: Any, config: VllmConfig) -> None:
        upstream(config)
        if config.observability_config.enable_mfu_metrics and is_ours(config.model_config):
            raise BrokenContractError(fault, "To start anyway, remove --enable-mfu-metrics.")

    patches.wrap(vllm.config.VllmConfig, "__post_init__", check)


def _patch_estimates() -> None:
    from vllm.v1.metrics import perf

    def estimate(upstream: Any, metrics: Any, vllm_config: VllmConfig) -> None:
        is_looped = looped_family(vllm_config.model_config.hf_config) is not None
        upstream(metrics, _with_visits_as_layers(vllm_config) if is_looped else vllm_config)

    patches.wrap(perf.ModelMetrics, "__init__", estimate)
    # vLLM leaves out all layers of a method that is not in this table.
    perf._QUANT_WEIGHT_BYTE_SIZE.update(dict.fromkeys(QUANTIZATION_METHODS, 0.5))


def _with_visits_as_layers(vllm_config: VllmConfig) -> VllmConfig:
    unrolled = copy.copy(vllm_config)
    model = unrolled.model_config = copy.copy(vllm_config.model_config)
    text = model.hf_text_config = copy.copy(model.hf_text_config)
    visits = plan_of(model.hf_config).visits
    vars(text)["num_hidden_layers"] = len(visits)
    if kinds := getattr(text, "layer_types", None):
        vars(text)["layer_types"] = [kinds[layer] for layer in visits]
    return unrolled
