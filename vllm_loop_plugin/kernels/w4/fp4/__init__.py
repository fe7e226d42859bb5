"""Linear layers with FP4 weights and 16-bit activations.

`reference` describes a weight and specifies the GEMM. `humming_layout` packs a weight for
a GPU, and `linear` multiplies by it: with `few_tokens` and `many_tokens` on Hopper, and with
Humming at token counts between those two and on other GPUs.
"""
