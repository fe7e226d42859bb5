"""Reads calibration text, and cuts it into windows of tokens."""
