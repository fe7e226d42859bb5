"""Compiles Triton kernels for a GPU that is not there."""

import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT
from tests.support.other_cards import Resources


def resources_of_launches(launch, capability):
    """Of each kernel that `launch(capability)` starts, in a process with no interpreter."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, f"{launch.__module__}:{launch.__name__}"]
    output = subprocess.check_output([*command, str(capability)], cwd=ROOT, env=environment)
    return [Resources(*each) for each in json.loads(output.splitlines()[-1])]


def _resources(compiled):
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Resources(registers, compiled.metadata.shared, stack, is_serialized=False)


def _compile_instead_of_launching(launch, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    target, needs = GPUTarget("cuda", capability, 32), []
    backend = make_backend(target)

    def run(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        needs.append(_resources(compile(ASTSource(kernel, *source), target, vars(options))))

    JITFunction.run = run
    launch(capability)
    return needs


if __name__ == "__main__":
    launch, capability = pkgutil.resolve_name(sys.argv[1]), int(sys.argv[2])
    print(json.dumps(_compile_instead_of_launching(launch, capability)))
