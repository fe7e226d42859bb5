"""The quantizer's inner loop: rounds a group of weights in turn, with error feedback."""
