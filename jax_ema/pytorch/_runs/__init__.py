"""`resume` and `export_run`: whole training runs between PyTorch and JAX."""
