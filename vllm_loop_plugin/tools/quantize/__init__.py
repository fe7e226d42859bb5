"""Makes checkpoints in Nunchaku's formats. It runs models in transformers, and imports no vLLM."""
