"""Rounds a layer's weights to 4 bits."""
