"""GPU kernels, each beside the PyTorch reference that specifies it."""
