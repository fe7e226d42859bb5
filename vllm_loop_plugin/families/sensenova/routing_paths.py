"""Decides which kernels SenseNova-Loop's routers run on."""

import functools

from vllm import envs
from vllm.config import VllmConfig

from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.families.sensenova.config import RouterSettings
from vllm_loop_plugin.families.sensenova.kernels.routing import cases, one_pass
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import platform_card
from vllm_loop_plugin.kernels.runtime.support import (
    current_device,
    why_no_cuda_kernels,
    why_no_gpu_kernels,
)


def choose_routing_paths(settings: RouterSettings, vllm_config: VllmConfig) -> tuple[bool, bool]:
    """Whether the routers are fused, and whether long prompts take one pass."""
    choices = _choose(settings, vllm_config)
    add_to_compile_key(vllm_config, repr(choices))
    return choices


def _choose(settings: RouterSettings, vllm_config: VllmConfig) -> tuple[bool, bool]:
    paths, model, card = tuned_paths(vllm_config), vllm_config.model_config, platform_card()
    hidden = model.get_hidden_size()

    def check(*, in_one_pass: bool) -> str | None:
        if card.is_tuned:
            return None
        sizes = (settings.streams, settings.rows, hidden, settings.iterations, model.dtype)
        own = functools.partial(cases.cases, *sizes, current_device(), in_one_pass=in_one_pass)
        return self_check.verdict("routing", (*sizes, in_one_pass), own, current_device()).why_not

    if not paths.choose(
        "fused routers", why_no_gpu_kernels(vllm_config) or check(in_one_pass=False)
    ):
        return False, False
    why_not = why_no_cuda_kernels(vllm_config, portable=True) or first_reason(
        (
            not one_pass.fits(settings.streams, hidden, model.dtype),
            "its kernel needs two BF16 streams of at most 4096 values",
        ),
        (
            not one_pass.fits_card(hidden, settings.rows, card),
            "a router does not fit this GPU's shared memory",
        ),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set"),
    )
    return True, paths.choose(
        "one-pass routing of long prompts", why_not or check(in_one_pass=True)
    )
