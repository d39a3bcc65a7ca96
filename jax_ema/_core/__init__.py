"""The state, the update rule and the Optax link. Imports neither Orbax nor Flax."""
