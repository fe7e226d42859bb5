"""Text to speech with Qwen3-Omni's Talker."""
