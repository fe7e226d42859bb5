"""The Talker's attention and experts for a few tokens, where launches and weight reads dominate."""
