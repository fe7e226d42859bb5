"""GEMM kernels for 4-bit weights."""
