"""The speech front end: the HTTP routes, `speak`, and the prompts that they build."""
