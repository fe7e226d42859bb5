"""Builds and loads a model with vLLM's own code, on the meta device and without kernels."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.checkpoint import dry_run
from vllm_loop_plugin.checkpoint.arrivals import is_plugin_class
from vllm_loop_plugin.checkpoint.audit import TensorAudit
from vllm_loop_plugin.checkpoint.headers import Headers
from vllm_loop_plugin.tools.single_rank import single_rank

_BACKEND = "vllm.model_executor.models.transformers.base.Base"
_SUPPORT_CHECKS = ("is_supported", "can_implement")


class _NoKernel(type):
    """Its classes stand in for the quantized GEMM kernel that vLLM picks as it builds a layer."""

    def __call__(cls, *_: Any, **__: Any) -> Any:
        return mock.MagicMock()

    def __getattr__(cls, name: str) -> Any:
        return (lambda *_, **__: (True, None)) if name in _SUPPORT_CHECKS else mock.MagicMock()


@contextlib.contextmanager
def without_hardware() -> Iterator[None]:
    """Keeps this machine's abilities out of the verdict, and undoes vLLM's changes afterwards."""
    kernel = _NoKernel("NoKernel", (), {})
    tables = (table for name, table in vars(linear).items() if name.startswith("_POSSIBLE_"))
    has_extension = hasattr(torch.ops._C, "silu_and_mul")  # A CUDA wheel's needs the GPU driver.
    with contextlib.ExitStack() as stack:
        patch: Any
        for patch in (
            *(mock.patch.dict(table, {current_platform._enum: [kernel]}) for table in tables),
            mock.patch.object(FusedMoEExperts, "is_supported_config", return_value=(True, None)),
            mock.patch.object(CPUAttentionBackend, "supports_kv_cache_dtype"),
            mock.patch.object(torch.ops, "_C", torch.ops._C if has_extension else mock.Mock()),
            mock.patch.object(compat, "why_not_v2_runner", return_value=None),
            # The CPU platform would change settings such as the dtype of recurrent states.
            mock.patch.object(type(current_platform), "check_and_update_config"),
            # vLLM would import itself again in a subprocess, to keep CUDA out of this one.
            mock.patch.object(registry, "_run_in_subprocess", lambda function: function()),
            # An engine would read this cache, and some classes differ on the CPU platform.
            mock.patch.object(registry._LazyRegisteredModel, "_save_modelinfo_to_cache"),
            mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True),
            mock.patch.dict(os.environ),
        ):
            stack.enter_context(patch)
        yield


@contextlib.contextmanager
def meta_model(config: VllmConfig) -> Iterator[Any]:
    """Yields the model inside a worker's context, as its only rank."""
    config.load_config, config.device_config.device = LoadConfig(), torch.device("meta")
    with contextlib.ExitStack() as stack:
        stack.enter_context(single_rank(config))
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        stack.enter_context(torch.no_grad())
        stack.enter_context(dry_run.DryRun())
        stack.enter_context(mock.patch.object(dry_run.DryRun, "is_active", True))
        stack.callback(dry_run.writes.clear)
        if config.model_config.using_transformers_backend():
            # It would change transformers' own class for good, and `export` builds that class next.
            stack.enter_context(mock.patch(f"{_BACKEND}._decorate_cls_for_torch_compile"))
        with torch.device("meta"):
            model = initialize_model(config)
        yield model


def load_headers(model: Any, config: VllmConfig, headers: Headers) -> None:
    """Raises what loading these tensors would raise, unless their values are the cause."""
    loader = DefaultModelLoader(config.load_config)
    loader.get_all_weights = lambda *_: iter(headers.items())
    loader.load_weights(model, config.model_config)
    for layer in list(model.modules()):
        if is_plugin_class(type(getattr(layer, "quant_method", None))):
            # Our methods first check that every tensor arrived. Packing them then needs values.
            with contextlib.suppress(NotImplementedError):
                layer.quant_method.process_weights_after_loading(layer)


def audit_headers(model: Any, config: VllmConfig, headers: Headers) -> None:
    """Holds one of vLLM's own models to the checks that the plugin's models get."""
    mapper, names = getattr(model, "hf_to_vllm_mapper", None), set(model.state_dict())
    audit = TensorAudit(model, config, mapper, decoder="model.layers.", unused=())
    audit.load(lambda weights: names | dict(weights).keys(), headers.items())
