"""A checkpoint's contents by name, and the sets of tensors in it that could be a model."""
