"""Configs and tensor headers, read and checked without vLLM."""
