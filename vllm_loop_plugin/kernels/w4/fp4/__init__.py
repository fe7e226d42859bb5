"""Linear layers with FP4 weights and 16-bit activations.

`reference` describes a weight and specifies the product. `humming_layout` packs a weight for
a GPU, and `linear` multiplies by it: with `few_tokens` and `many_tokens` on Hopper, and with
Humming between the two and on other cards.
"""
