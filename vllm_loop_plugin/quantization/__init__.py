"""4-bit formats: what lies on disk, vLLM's configs for it, and the methods that run it."""
