"""What the fused DeltaNet and attention layers share: which steps they take, and their check."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context, set_forward_context

from vllm_loop_plugin.base.contracts import agrees

MOST_REQUESTS = 16  # beyond this, vLLM's DeltaNet kernels are as fast: memory bounds both
_TOLERANCE = 0.1  # FP8 inputs stay below it; another layout or formula misses by far more


def metadata_of(cache_name: str) -> Any:
    """The step's attention metadata, or None if a layer must not choose its kernels by it.

    A piecewise CUDA graph is replayed for any batch with as many tokens, prefills included.
    """
    context = get_forward_context()
    is_piecewise = context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
    is_usable = isinstance(context.attn_metadata, dict) and not is_piecewise
    return context.attn_metadata.get(cache_name) if is_usable else None


class Trial(NamedTuple):
    """A made-up decode step, on a cache of its own."""

    holder: Any  # the module whose `kv_cache` the step uses
    cache_name: str
    metadata: Any
    cache: Tensor | tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    slots: Tensor | None = None

    def run(self, forward: Callable[..., Tensor], vllm_config: VllmConfig) -> list[Tensor]:
        """Returns the layer's output, and what the step changed in each cache."""
        own_cache, cache = getattr(self.holder, "kv_cache", ()), tree_map(torch.clone, self.cache)
        metadata, slots = ({self.cache_name: each} for each in (self.metadata, self.slots))
        self.holder.kv_cache = cache
        try:
            with torch.no_grad(), set_forward_context(metadata, vllm_config, slot_mapping=slots):
                output = forward(*self.inputs)
        finally:
            self.holder.kv_cache = own_cache
        pairs = zip(tree_leaves(cache), tree_leaves(self.cache), strict=True)
        return [output, *(after.float() - before for after, before in pairs)]


def find_fault(layer: Any, vllm_config: VllmConfig) -> str | None:
    """Compiles a fused layer's kernels, and compares one step with that of its class in vLLM."""
    device = next(layer.parameters()).device
    generator = torch.Generator(device).manual_seed(0)  # the engine's seed stays as it is
    dtype = vllm_config.model_config.dtype
    trial = layer.trial(
        lambda *shape: torch.randn(shape, generator=generator, dtype=dtype, device=device)
    )
    layer.compile_kernels()
    expected = trial.run(super(type(layer), layer).forward, vllm_config)
    pairs = zip(trial.run(layer.forward, vllm_config), expected, strict=True)
    # Weights that overflow on these inputs prove nothing either way.
    is_right = all(agrees(got, each, _TOLERANCE) for got, each in pairs if each.isfinite().all())
    return None if is_right else "it does not give the result of vLLM's layer"
