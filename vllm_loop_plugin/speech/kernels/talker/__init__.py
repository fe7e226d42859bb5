"""The Talker's layers for a few rows, where the time goes to launches and to reading weights."""
