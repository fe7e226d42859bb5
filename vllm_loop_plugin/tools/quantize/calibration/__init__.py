"""The built-in calibration text, and the windows of tokens that any text is cut into."""
