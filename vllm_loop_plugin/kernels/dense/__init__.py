"""Linear layers with BF16 weights, fused with their neighbours to save kernel launches."""
