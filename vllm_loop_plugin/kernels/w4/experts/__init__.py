"""A mixture of gated FP4 experts. `reference` is the specification.

`humming` and `marlin` run both GEMMs on those libraries, with `glue` between and after them.
`few_tokens` does everything in two launches, on Humming's copy of the weights.
"""
