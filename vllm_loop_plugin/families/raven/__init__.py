"""Huginn and the models retrofitted to its form, which all have the architecture name Raven.

A prelude of layers runs once, a core `mean_recurrence` times, and a coda once. Each pass of the
core starts from a linear map of the last pass's state and the prelude's output.
"""

ARCHITECTURE = "RavenForCausalLM"
