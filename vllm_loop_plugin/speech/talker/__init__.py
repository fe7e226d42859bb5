"""Qwen3-Omni's Talker: one engine token is one frame of audio codes."""
