"""Depth per request: each request runs as many passes as it asks for, in a shared batch.

The model always has all its passes. After each one comes a *boundary*, where `control.py` sets
aside the tokens that are done, and skips the passes that no token of the step needs.
"""

LOOP_PASSES = "loop_passes"  # the key in a request's `extra_args`
