"""Reads the `quantization_config` of each tool that writes FP4 checkpoints."""
