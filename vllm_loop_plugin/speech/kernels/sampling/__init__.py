"""Draws one audio code for each request, with noise that depends on nothing but its seed."""
