"""Linear layers with FP4 weights and 16-bit activations.

`reference` describes a weight and specifies the product. `humming_layout` packs a weight for
a GPU, and `linear` multiplies by it: with `few_tokens` on Hopper, and otherwise with Humming.
"""
