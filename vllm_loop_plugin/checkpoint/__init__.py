"""Configs and tensor headers, read and checked. Only `stored` needs vLLM."""
