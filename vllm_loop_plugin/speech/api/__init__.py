"""Speech from a Talker's engine: the routes, `speak`, and codes to audio."""
