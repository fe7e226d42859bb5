"""A mixture of gated FP4 experts. `reference` is the specification.

`humming` and `marlin` run both GEMMs on those libraries, with `glue` between and after them.
On Humming's copy of the weights, `few_tokens` does everything in two launches, and `fp8`
multiplies many tokens in 8 bits.
"""
