"""A stored layer has weights; a visit is one run of it, and has a cache."""
