"""What each 4-bit method does at startup: log its kernels, and check them against the reference."""

from typing import Any

from torch import Tensor

from vllm_loop_plugin.base import compat, patches
from vllm_loop_plugin.base.contracts import BrokenContractError, agrees, require_overrides
from vllm_loop_plugin.base.tuned_paths import TunedPaths
from vllm_loop_plugin.checkpoint.first_load import prepare_engine
from vllm_loop_plugin.quantization.backends import Backend

# A wrong layout or scale misses by far more than rounding does.
_TOLERANCES = dict.fromkeys(Backend, 0.1) | {Backend.NATIVE: 0.4}


def join_engine(method: object, vllm_config: Any) -> TunedPaths:
    """Called by the constructor of a method that repacks its weights."""
    require_overrides(type(method))
    if setting := compat.asks_for_direct_reload(vllm_config):
        raise ValueError(
            f"{setting} writes new weights over the old ones, but "
            f"{vllm_config.model_config.quantization} repacks them. Remove the setting: "
            "`reload_weights` then rebuilds one layer at a time."
        )
    patches.reload_layerwise(vllm_config)
    return prepare_engine(vllm_config)


def report_backend(paths: TunedPaths, layers: str, backend: Backend, why_not: str | None) -> None:
    """`why_not` is why these layers do not run on the plugin's kernels."""
    if backend is Backend.NATIVE:
        paths.choose(f"{layers} layers ({backend.value})")
    paths.choose(f"{layers} kernels", why_not and f"{why_not}. The layers run on {backend.value}")


def prove_backend(backend: Backend, name: str, got: Tensor, expected: Tensor) -> None:
    """Humming, Marlin and vLLM's W4A4 read the scales by conventions that may change."""
    if expected.isfinite().all() and not agrees(got, expected, _TOLERANCES[backend]):
        kernels = "Humming or " * (backend is Backend.PLUGIN) + backend.value
        raise BrokenContractError(
            f"{name} does not give the reference's result on {kernels}",
            "To run on the slow reference, pass --additional-config "
            '\'{"vllm_loop_plugin": {"kernels": "reference"}}\'.',
        )
