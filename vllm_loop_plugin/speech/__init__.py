"""Text to speech with Qwen3-Omni's Talker."""

TALKER = "Qwen3OmniTalkerForSpeech"
TALKER_CONFIG_FORMAT = "qwen3_omni_talker"
