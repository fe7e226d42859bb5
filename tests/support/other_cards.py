"""Compiles the kernels for other GPUs, and runs them on Hopper as they are built for those."""

import contextlib
import re
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from cuda.bindings import nvrtc as bindings

from vllm_loop_plugin.kernels.runtime import card, disk_cache, program, self_check, support
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.nvrtc import checked
from vllm_loop_plugin.kernels.w4.fp4 import humming_layout

CARDS = {
    "A100": Card(80, 108),
    "RTX 3090": Card(86, 82),
    "RTX 4090": Card(89, 128),
    "B200": Card(100, 148),
    "RTX 5070 Ti": Card(120, 70),
    "RTX 5090": Card(120, 170),
    "DGX Spark": Card(121, 48),
}


def _compile(kernel, options, output):
    source = (program.PACKAGE / kernel.source).read_bytes()
    unit = checked(bindings.nvrtcCreateProgram(source, b"kernel.cu", 0, [], []))
    words = [word.encode() for word in (*options, f"-I{program.PACKAGE}")]
    (status,) = bindings.nvrtcCompileProgram(unit, len(words), words)

    def read(kind):
        data = bytearray(checked(getattr(bindings, f"nvrtcGet{kind}Size")(unit)))
        getattr(bindings, f"nvrtcGet{kind}")(unit, data)
        return bytes(data)

    if int(status):
        raise RuntimeError(read("ProgramLog").decode())
    return read(output)


class Resources(NamedTuple):
    registers: int  # of a thread
    shared_bytes: int  # static and dynamic
    local_bytes: int  # spills, and arrays that did not stay in registers
    is_serialized: bool  # whether the compiler made each `wgmma` wait for the one before


def resources(kernel):
    options = (*kernel.options(), "--ptxas-options=-v", "--no-cache")
    log = _compile(kernel, options, "ProgramLog").decode()
    static = re.search(r"(\d+) bytes smem", log)
    return Resources(
        int(re.search(r"Used (\d+) registers", log)[1]),
        kernel.shared_bytes + int(static[1] if static else 0),
        int(re.search(r"(\d+) bytes stack frame", log)[1]),
        "serialized" in log,
    )


@contextlib.contextmanager
def running_as_ptx():
    """Hopper's driver compiles the PTX of an older GPU. Newer ones' kernels use nothing newer."""
    own_compile, own = program.Program.compile, card.platform_card().capability

    def compile_for_any(kernel):
        if kernel.card.capability == own:
            return own_compile(kernel)
        target = f"--gpu-architecture=compute_{min(kernel.card.capability, own)}"
        return _compile(kernel, (target, *kernel.options()[1:]), "PTX")

    with mock.patch.object(program.Program, "compile", compile_for_any):
        yield


def _forget():
    for cached in (card.card_of, support.find_cuda_fault, humming_layout.packed_shape):
        cached.cache_clear()
    self_check._verdicts.clear()


@contextlib.contextmanager
def as_card(name):
    """Only the plugin believes it. Its cache of verdicts starts empty."""
    major, minor = divmod(CARDS[name].capability, 10)
    facts = SimpleNamespace(major=major, minor=minor, multi_processor_count=CARDS[name].sms)
    cuda = SimpleNamespace(get_device_properties=lambda _: facts)
    platform = mock.Mock()
    platform.get_device_capability().to_int.return_value = CARDS[name].capability
    with contextlib.ExitStack() as stack:
        cache = SimpleNamespace(VLLM_CACHE_ROOT=stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(running_as_ptx())
        stack.enter_context(mock.patch.object(disk_cache, "envs", cache))
        stack.enter_context(mock.patch.object(card, "current_platform", platform))
        stack.enter_context(
            mock.patch.object(card, "torch", SimpleNamespace(cuda=cuda, version=torch.version))
        )
        # Humming still runs on all of the real GPU's SMs.
        stack.enter_context(mock.patch.object(humming_layout, "new_locks", _many_locks))
        stack.callback(_forget)
        _forget()
        yield


def _many_locks(device):
    return torch.zeros(4096, dtype=torch.int32, device=device)


def always_faster():
    """The choice of kernels then does not depend on the timings of a shared GPU."""
    return mock.patch.object(
        self_check, "median_microseconds", lambda works, _: [1, 2][: len(works)]
    )
