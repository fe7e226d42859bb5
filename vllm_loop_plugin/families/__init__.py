"""The looped model families, in a file or a folder each."""
