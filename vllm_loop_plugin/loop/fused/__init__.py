"""Runs a looped family's layers on the plugin's kernels.

In a decode step, each of those kernels starts while the one before it still runs, and fetches its
weights or its cache meanwhile (programmatic dependent launch). A kernel of vLLM's breaks the chain.
"""
