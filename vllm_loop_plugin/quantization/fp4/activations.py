"""Which FP4 layers multiply in FP8: `"activations"` in the plugin's settings."""

from typing import Any

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.settings import Settings
from vllm_loop_plugin.base.tuned_paths import first_reason
from vllm_loop_plugin.quantization import LOOP_FP4
from vllm_loop_plugin.quantization.backends import Backend, KernelContext

FP8_PRODUCTS = "FP8 products"
_SETTING = '--additional-config sets "activations": "{}"'


def wants_fp8(context: KernelContext, backend: Backend, *, checkpoint_asks: bool) -> bool:
    """The reference rounds as the kernels do, but only if the user has asked."""
    if context.activations != "fp8":
        is_possible = backend is Backend.PLUGIN and context.card.has("fp8")
        return context.activations == "auto" and checkpoint_asks and is_possible
    card = context.card
    obstacle = first_reason(
        (
            card.capability and not card.has("fp8"),
            f"this GPU has compute capability {card.capability / 10}, and FP8 needs 8.9",
        ),
        (context.batch_invariant, "VLLM_BATCH_INVARIANT is set, and only large steps are rounded"),
        (backend in (Backend.HUMMING, Backend.MARLIN), f"the layers would run on {backend.value}"),
    )
    if obstacle:
        raise ValueError(f"{_SETTING.format('fp8')}, but {obstacle}. Remove the setting.")
    return True


def refuse_the_setting_without_fp4_layers() -> None:
    """No other code of the plugin runs for a model that is not the plugin's."""
    from vllm.engine.arg_utils import EngineArgs

    def check(upstream: Any, *args: Any, **kwargs: Any) -> Any:
        config = upstream(*args, **kwargs)
        method = config.model_config.quantization
        asked = Settings.of(config.additional_config).activations
        is_met = asked == "auto" or (asked == "unquantized" and not method)
        if method != LOOP_FP4 and not is_met:
            raise ValueError(
                f"{_SETTING.format(asked)}, which only {LOOP_FP4} reads, but the model runs "
                f"{f'with {method}' if method else 'unquantized'}. For an NVFP4 or MXFP4 "
                f"checkpoint add --quantization {LOOP_FP4}, or else remove the setting."
            )
        return config

    patches.wrap(EngineArgs, "create_engine_config", check)
