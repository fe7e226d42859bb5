"""With PDL (programmatic dependent launch) a kernel may start before the one ahead of it ends."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Only weights may be touched before this."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
