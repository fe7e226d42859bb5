"""Runs every feature's checks of its kernels on this machine's GPU, with no checkpoint."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.features import all_features
from vllm_loop_plugin.kernels.runtime import self_check
from vllm_loop_plugin.kernels.runtime.card import card_of
from vllm_loop_plugin.kernels.runtime.self_check import Check, Verdict
from vllm_loop_plugin.kernels.runtime.support import NO_GPU, current_device, find_cuda_fault
from vllm_loop_plugin.tools.single_rank import single_rank

# The rows of every product that the checks give Humming: tokens, or tokens times their experts.
_HUMMING_ROWS = (1, 8, 16, 32, 64, 256, 512, 2048, 16384)


class Finding(NamedTuple):
    check: Check
    verdict: Verdict | None  # None if it could not be run


def why_no_checks() -> str | None:
    if describe_card() is None:
        return f"{NO_GPU} that this installation of vLLM can use"
    return find_cuda_fault(current_device())


def describe_card() -> dict[str, Any] | None:
    if not (current_platform.is_cuda() and torch.cuda.is_available()):
        return None
    card = card_of(current_device())
    return {
        "name": torch.cuda.get_device_name(),
        "compute_capability": card.capability / 10,
        "sms": card.sms,
        "is_tuned": card.is_tuned,
    }


def examine(announce: Callable[[Check], object]) -> Iterator[Finding]:
    """Nothing is read from the starts' cache of verdicts, and nothing is written to it."""
    device = current_device()
    with single_rank(VllmConfig()), _humming_compiles_only_what_is_timed():
        for check in (each for feature in all_features() for each in feature.kernel_checks(device)):
            announce(check)
            verdict = None
            if self_check.is_usable(device):
                with contextlib.suppress(torch.OutOfMemoryError):  # a server may be running
                    verdict = self_check.measure(check.cases, device)
            yield Finding(check, verdict)


def _humming_compiles_only_what_is_timed() -> contextlib.AbstractContextManager[object]:
    try:
        patches.compile_humming_kernels_once()
        return humming_compiles_only(_HUMMING_ROWS)
    except ImportError:  # its checks will say so
        return contextlib.nullcontext()


def humming_compiles_only(sizes: Iterable[int]) -> Any:
    """At a layer's first call, Humming compiles some 30 kernels, each for a range of tokens.

    Under this patch it keeps the ranges with one of these sizes, and its own kernel for each.
    """
    module = importlib.import_module("humming.kernel.humming")
    all_ranges = module.get_heuristics_config

    def used_ranges(*args: Any, **options: Any) -> list[Any]:
        ranges = all_ranges(*args, **options)
        return [each for each in ranges if any(each[0] < size <= each[1] for size in sizes)]

    return mock.patch.object(module, "get_heuristics_config", used_ranges)
