"""A mixture of gated FP4 experts. `reference` is the specification.

`humming` and `marlin` run both products on those kernels, with `glue` between and after them.
`few_tokens` does everything in two launches, on Humming's copy of the weights.
"""
