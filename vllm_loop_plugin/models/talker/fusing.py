"""When our kernels may read a module's weights in place of its layers, and how they take them."""

from collections.abc import Iterable
from typing import Any

from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from vllm_loop_plugin.kernels.ops import runs_hopper_kernels
from vllm_loop_plugin.kernels.talker import linear
from vllm_loop_plugin.kernels.talker.reference import HeadNorms, Norm


def is_plain(layer: Any) -> bool:
    return isinstance(layer.quant_method, UnquantizedLinearMethod) and layer.bias is None


def can_fuse(modules: Iterable[Any]) -> bool:
    """Whether `linear.linear` can stand for each linear layer among them."""
    return get_tensor_model_parallel_world_size() == 1 and all(
        is_plain(layer) and runs_hopper_kernels(layer.weight.device) and linear.fits(layer.weight)
        for layer in modules
        if isinstance(layer, LinearBase)
    )


def norm_of(norm: Any) -> Norm:
    return norm.weight, norm.variance_epsilon


def head_norms_of(attention: Any) -> HeadNorms:
    return attention.q_norm.weight, *norm_of(attention.k_norm)
