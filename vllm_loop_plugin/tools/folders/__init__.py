"""Reads and writes checkpoint folders, for the commands that make one from another."""
