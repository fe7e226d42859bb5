"""Linear layers with 4-bit weights in groups, and optional offsets, smoothing and low-rank branch.

`reference` describes a weight and specifies the product.
"""
