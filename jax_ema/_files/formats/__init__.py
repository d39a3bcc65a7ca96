"""Bytes to nested dicts of lazy arrays, and back. Knows nothing of averages or of JAX."""
