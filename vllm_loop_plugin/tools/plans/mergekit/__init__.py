"""Turns a mergekit self-merge into the plan that gives the same model, or refuses it."""
