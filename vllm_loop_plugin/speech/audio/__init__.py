"""Turns the Talker's codes into a waveform, and encodes it."""
