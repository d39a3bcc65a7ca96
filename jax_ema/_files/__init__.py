"""Reads and writes anyone's checkpoint. JAX is imported only to write an Orbax folder."""
