"""Models and runs that move between PyTorch and JAX."""
