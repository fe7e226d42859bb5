"""GPU kernels that only speech uses."""
