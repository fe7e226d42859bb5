"""How the plugin patches a function of vLLM or Humming, and the patches that features share.

docs/architecture.md lists every patch. None changes a model that is not the plugin's, though a
config that holds a misspelt or misplaced plan is refused.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from vllm_loop_plugin.base.compat import VllmConfig


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes `owner.name` call `wrapper(upstream, ...)`, in place of any from the same module."""
    current = getattr(owner, name)
    patched = unpatched = getattr(current, "unpatched", current)
    wrappers = getattr(current, "wrappers", {}) | {wrapper.__module__: wrapper}
    for each in wrappers.values():
        patched = _wrapped(patched, each)
    patched.unpatched, patched.wrappers = unpatched, wrappers
    setattr(owner, name, patched)


def _wrapped(upstream: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(upstream)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(upstream, *args, **kwargs)

    return patched


def before_front_end(step: Callable[[Any], None]) -> None:
    """Calls `step` with the `ModelConfig`, before an engine's front end is built."""
    from vllm.v1.engine.input_processor import InputProcessor

    def build(
        upstream: Any, processor: Any, vllm_config: VllmConfig, *args: Any, **kw: Any
    ) -> None:
        step(vllm_config.model_config)
        upstream(processor, vllm_config, *args, **kw)

    wrap(InputProcessor, "__init__", build)


def before_model_resolution(step: Callable[[Any], None]) -> None:
    """Runs `step` once per `ModelConfig`, after `--hf-overrides` and before the class is chosen.

    vLLM's own hooks are found by the resolved architecture, which is too late to choose one, or by
    model type, and see neither `--model-impl` nor the overrides. Through them a request to loop an
    unknown family would be dropped without a word.
    """
    from vllm.config import ModelConfig

    def run_step(upstream: Any, config: ModelConfig, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(config, "model_arch_config"):
            step(config)
        return upstream(config, *args, **kwargs)

    wrap(ModelConfig, "get_model_arch_config", run_step)


def after_model_resolution(check: Callable[[Any], None]) -> None:
    """Runs `check` on each new `ModelConfig`. It wraps the one method that vLLM cannot rename."""
    from vllm.config import ModelConfig

    def run_check(upstream: Any, config: ModelConfig, *args: Any, **kwargs: Any) -> None:
        upstream(config, *args, **kwargs)
        check(config)

    wrap(ModelConfig, "__init__", run_check)


@contextlib.contextmanager
def substituting(makers: Mapping[str, Callable[[Any], nn.Module]]) -> Iterator[None]:
    """Replaces each module that a constructor assigns to one of these names by `maker(module)`.

    That happens at once, so a large embedding is freed before the layers are allocated.
    """

    def substitute(parent: nn.Module, name: str, module: nn.Module) -> Any:
        return makers[name](module) if name in makers else module

    with register_module_module_registration_hook(substitute):
        yield


# The engines with repacked layers, by the id of `compilation_config`, which config copies share.
_repacked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def reload_layerwise(vllm_config: VllmConfig) -> None:
    """Makes `reload_weights` rebuild this engine's layers one by one. Call it before loading.

    By default vLLM writes a checkpoint straight over the old parameters, whose memory must then
    still fit the checkpoint's layout. It lists the methods that repack too much for that, such as
    Humming, and has no way for a plugin to join the list.
    """
    try:
        from vllm.model_executor.model_loader.reload import direct
    except ImportError:  # 0.32 always reloads layerwise
        return

    def refusal(upstream: Any, config: VllmConfig) -> str | None:
        is_ours = id(config.compilation_config) in _repacked
        return "the 4-bit layers of vllm-loop-plugin" if is_ours else upstream(config)

    _repacked[id(vllm_config.compilation_config)] = vllm_config.compilation_config
    if hasattr(direct, "direct_reload_refusal"):  # if not, a reload fails with vLLM's own message
        wrap(direct, "direct_reload_refusal", refusal)


def compile_humming_kernels_once() -> None:
    """Humming compiles a layer's kernels in threads, one for each range of token counts.

    Ranges often share a kernel, and two threads that build the same one can crash the start.
    """
    from humming.jit.runtime import KernelRuntime

    def compile_distinct(upstream: Any, specs: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        keys = [repr((kind, sorted(options.items()))) for kind, options in specs]
        distinct = dict(zip(keys, specs, strict=True))
        kernels = dict(zip(distinct, upstream(distinct.values(), *args, **kwargs), strict=True))
        return [kernels[key] for key in keys]

    if hasattr(KernelRuntime, "compile_many"):
        wrap(KernelRuntime, "compile_many", compile_distinct)
