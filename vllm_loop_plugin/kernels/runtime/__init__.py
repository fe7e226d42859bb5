"""How every kernel is compiled, launched and registered with PyTorch."""
