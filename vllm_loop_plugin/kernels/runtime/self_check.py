"""Checks a kernel against its reference on the GPU at hand, and times it against its rival.

The rival is what would run in the kernel's place: nearly always vLLM's own kernel. A start asks
this on a GPU that the plugin was not tuned on, and `vllm-loop doctor` asks it on any.
"""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_loop_plugin.base.compile_key import plugin_build
from vllm_loop_plugin.kernels.runtime import disk_cache
from vllm_loop_plugin.kernels.runtime.timing import median_microseconds

_TOLERANCE = 0.03  # 16-bit rounding stays far below it, and a wrong layout misses by far more
_PACKAGES = {"vllm", "torch", "triton", "humming-kernels", "flashinfer-python"}


class Case(NamedTuple):
    """One number of tokens. A kernel's cases come in rising order."""

    tokens: int
    compare: Callable[[], Sequence[Tensor]]  # the kernel's result, and the reference's
    ours: Callable[[], object]
    rival: Callable[[], object] | None


class Check(NamedTuple):
    """A kernel on made-up weights, for `vllm-loop doctor`."""

    name: str
    rival: str
    cases: Callable[[], Iterable[Case]]


class Measurement(NamedTuple):
    tokens: int
    error: float  # the relative distance from the reference
    microseconds: float
    rival_microseconds: float | None = None

    @property
    def speedup(self) -> float:
        return (self.rival_microseconds or self.microseconds) / self.microseconds


class Verdict(NamedTuple):
    measurements: list[Measurement]
    fault: str | None = None
    has_raised: bool = False  # the cause may then be transient, such as a full disk

    @property
    def most_tokens(self) -> int:
        """Up to where the kernel is right and no slower than its rival, or 0."""
        wins = takewhile(lambda each: each.speedup >= 1 and not self.fault, self.measurements)
        return max((each.tokens for each in wins), default=0)

    @property
    def why_not(self) -> str | None:
        if self.fault or self.most_tokens:
            return self.fault
        tokens, _, ours, rival = self.measurements[0]
        return f"at {tokens} tokens it takes {ours:.0f} us on this GPU, and its rival {rival:.0f}"


def stateless_case(
    x: Tensor,
    ours: Callable[[Tensor], Tensor],
    rival: Callable[[Tensor], object] | None,
    reference: Callable[[Tensor], Tensor],
    step: int = 1,
) -> Case:
    """`reference` may compute only every `step`-th output."""
    works = functools.partial(ours, x), rival and functools.partial(rival, x)
    return Case(len(x), lambda: (ours(x)[:, ::step], reference(x)), *works)


def _distance(got: Tensor, expected: Tensor) -> float:
    """Where even the reference overflows, the weights are at fault and not the kernel."""
    got, expected = (each[expected.isfinite()].double() for each in (got, expected))
    return float((got - expected).norm() / expected.norm().clamp(min=1e-30))


def measure(cases: Callable[[], Iterable[Case]], device: torch.device) -> Verdict:
    measurements: list[Measurement] = []
    try:
        with torch.no_grad(), set_default_torch_dtype(torch.float32):
            for case in cases():
                error = _distance(*case.compare())
                if not error <= _TOLERANCE:
                    fault = f"at {case.tokens} tokens it is {error:.2g} from its reference"
                    return Verdict(measurements, fault)
                times = median_microseconds(list(filter(None, (case.ours, case.rival))), device)
                measurements.append(Measurement(case.tokens, error, *times))
    except torch.OutOfMemoryError:  # that says nothing of the kernel, and must not be remembered
        raise
    except Exception as error:  # NVRTC, Triton and Humming each have errors of their own
        return Verdict(measurements, f"it does not work here ({error!r})", has_raised=True)
    return Verdict(measurements)


class KernelCrashedError(Exception):
    """It is no `RuntimeError`, which callers take as a reason to carry on without the kernel."""


class _InconclusiveError(Exception):
    """Carries a verdict past the cache on disk."""


_verdicts: dict[tuple[str, object, torch.device], Verdict] = {}


def verdict(
    name: str, key: object, cases: Callable[[], Iterable[Case]], device: torch.device
) -> Verdict:
    """`measure`, once for each GPU model and installation. `key` has all that shapes the kernel."""
    if (name, key, device) not in _verdicts:
        found = _stored_verdict(name, key, cases, device)
        if found.fault and not is_usable(device):
            raise KernelCrashedError(
                f"The plugin's kernel {name} crashed on this GPU: {found.fault}. Start again, and "
                "it will be left out. Please report the output of `vllm-loop doctor --json`."
            )
        _verdicts[name, key, device] = found
    return _verdicts[name, key, device]


def _stored_verdict(
    name: str, key: object, cases: Callable[[], Iterable[Case]], device: torch.device
) -> Verdict:
    def conclude() -> bytes:
        found = measure(cases, device)
        if found.has_raised and is_usable(device):
            raise _InconclusiveError(found)
        return json.dumps(found).encode()

    everything = (key, torch.cuda.get_device_name(device), _installation())
    try:
        rows, *others = json.loads(disk_cache.cached("self_checks", name, everything, conclude))
    except _InconclusiveError as error:
        return error.args[0]
    return Verdict([Measurement(*row) for row in rows], *others)


def is_usable(device: torch.device) -> bool:
    """After some faults of a kernel, CUDA refuses all further work of the process."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


@functools.cache
def _installation() -> list[str]:
    packages = ((each.name or "", each.version) for each in metadata.distributions())
    names = ((name.replace("_", "-"), version) for name, version in packages)
    used = {f"{name} {version}" for name, version in names if name in _PACKAGES or "nvrtc" in name}
    return [plugin_build(), *sorted(used)]
