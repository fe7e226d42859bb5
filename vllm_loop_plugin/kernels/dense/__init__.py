"""16-bit linear layers fused with what surrounds them, for models that are bound by launches."""
