"""The routed residual (mHC) of SenseNova-Loop.

`reference` is the specification. `fused` has the same two entry points, `route` and
`collapse`, on the Triton code of `triton_kernels` and, for long prompts, on `one_pass`.
"""
