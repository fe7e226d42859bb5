"""The quantizer's inner loop: rounds a group one input at a time, with error feedback."""
