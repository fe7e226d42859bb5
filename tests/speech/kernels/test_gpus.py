"""The speech kernels in Triton compile for consumer cards, and fit their shared memory."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT


@pytest.mark.full
@pytest.mark.parametrize("capability", [86, 89, 120])
def test_shared_memory(capability):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, str(capability)]
    sizes = subprocess.check_output(command, cwd=ROOT, env=environment).split()
    assert len(sizes) == 4
    assert max(map(int, sizes)) <= 99 * 1024


def _compile_instead_of_launching(capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)

    def run(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        print(compile(ASTSource(kernel, *source), target, vars(options)).metadata.shared)

    JITFunction.run = run


def _launch_all():
    from vllm_loop_plugin.speech.kernels.convolution.fused import Convolution, convolve
    from vllm_loop_plugin.speech.kernels.sampling.fused import Draws, draw
    from vllm_loop_plugin.speech.kernels.talker.attention import attend

    def zeros(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype)

    for width in (768, 192):  # the largest tiles
        layer = Convolution(zeros(width, 7, width), zeros(width), 1, 6, torch.zeros(2, width))
        convolve(zeros(16, width), layer)
    norms = zeros(128), zeros(128), 1e-6
    attend(zeros(2, 4096), 0, zeros(2, 1, 8, 16, 128), torch.zeros(16, 128), norms)
    marks, codes = zeros(1, 3072, dtype=torch.int8), zeros(1, 9, 16, dtype=torch.int16)
    draws = Draws(zeros(1, dtype=torch.int64), torch.zeros(1, 2, 4), marks, codes)
    batch, frame = zeros(2, 1, dtype=torch.int32), zeros(1, 16, dtype=torch.int32)
    draw(zeros(1, 3072), 0, batch, draws, zeros(3072, 1024), frame, zeros(1, 1024))


if __name__ == "__main__":
    _compile_instead_of_launching(int(sys.argv[1]))
    _launch_all()
