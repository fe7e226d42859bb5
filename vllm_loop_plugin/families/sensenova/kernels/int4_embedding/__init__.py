"""Rows of an INT4 embedding table. `reference` is the specification, `fused` the GPU's."""
