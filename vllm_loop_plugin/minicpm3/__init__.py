"""MiniCPM3 with the latent cache that it was designed for."""
