"""Named, lazy tensors, what is known of them, and their arithmetic. Needs only NumPy."""
