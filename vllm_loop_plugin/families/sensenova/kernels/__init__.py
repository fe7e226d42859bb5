"""GPU kernels that only SenseNova-Loop uses."""
