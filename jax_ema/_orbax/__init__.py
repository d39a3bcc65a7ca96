"""Orbax checkpoints: finding, reading, writing and restoring them by name."""
