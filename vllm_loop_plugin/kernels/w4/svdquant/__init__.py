"""Linear layers with 4-bit weights in groups, and optional offsets, smoothing and low-rank branch.

`reference` describes a weight and specifies the product. `layout` packs a weight for a GPU, and
`linear` multiplies by it: with `few_tokens`, with `many_tokens` on Hopper, and with `dense` for
the most. `prepare` makes their inputs where they do not smooth and project down by themselves.
"""
