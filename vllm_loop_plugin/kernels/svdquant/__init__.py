"""Linear layers with 4-bit weights in groups, and optional offsets, smoothing and low-rank branch.

`reference` describes a weight and specifies the product. `layout` packs a weight for a GPU, and
`linear` multiplies by it: with `few_tokens` on Hopper, and with `tiled` for more tokens and on
other cards.
"""
