"""The steps between MiniCPM3's projections and its attention: RMSNorm, RoPE and cache write."""
