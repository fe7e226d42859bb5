"""Reads checkpoints, and checks that a model receives every tensor that it needs."""
