"""Linear layers with 4-bit weights and optional offsets, smoothing and low-rank correction.

`reference` describes a weight and specifies the GEMM. `layout` packs a weight for a GPU. `linear`
multiplies by it with `few_tokens`, `many_tokens` or `via_cublas`, by the number of tokens.
`prepare` smooths, rounds and projects the inputs for the kernels that do not do so themselves.
"""
