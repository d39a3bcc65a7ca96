"""What is known of optimizers and learning-rate schedulers, in PyTorch and in Optax."""
