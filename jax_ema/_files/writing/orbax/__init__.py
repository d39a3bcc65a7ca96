"""Saves a tree as an Orbax folder. Nothing else in `_files` imports JAX or Orbax."""
