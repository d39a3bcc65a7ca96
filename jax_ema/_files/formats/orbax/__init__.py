"""Orbax's folders, read and replaced without Orbax or JAX."""
