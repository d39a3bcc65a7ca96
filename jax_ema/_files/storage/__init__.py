"""Locations, ranges of bytes and safe replacement. Knows nothing of tensors."""
