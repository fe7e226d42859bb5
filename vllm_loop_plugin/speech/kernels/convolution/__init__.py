"""A 1-D convolution with the residual sum and the Snake activation that follow it."""
