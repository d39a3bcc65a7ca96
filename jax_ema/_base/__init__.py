"""What every job shares: errors, `Tensor`, `Weights` and whether a link is last. No JAX."""
