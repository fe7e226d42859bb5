"""Reads what `--plan` is given: the short form, JSON, or a mergekit YAML."""
