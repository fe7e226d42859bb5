"""MiniCPM3 with the latent cache that it was designed for."""

ARCHITECTURE, UPSTREAM = "LatentMiniCPM3ForCausalLM", "MiniCPM3ForCausalLM"
