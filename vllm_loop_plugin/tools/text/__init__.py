"""Reads the text that a command calibrates on or scores: prose, records and chats."""
