"""Attention for a decode step of few requests, on the cache layout of vLLM's FlashAttention."""
