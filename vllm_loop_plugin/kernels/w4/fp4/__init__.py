"""Linear layers with FP4 weights and 16-bit activations.

`reference` describes a weight and specifies the GEMM. `humming_layout` packs a weight for a GPU,
and `linear` multiplies by it, with `few_tokens`, `mid_tokens`, `many_tokens` or `humming`. On FP4
tensor cores, `few_tokens` reads vLLM's own copy instead, which is in `blackwell_layout`.
"""
