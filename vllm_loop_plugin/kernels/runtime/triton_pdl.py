"""With PDL (programmatic dependent launch) a kernel may start before the previous one ends."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Only weights may be touched before this."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def start_next(PDL: tl.constexpr) -> None:
    """Lets the next kernel fetch its weights while this one still waits for its inputs."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
