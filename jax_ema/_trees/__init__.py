"""The names and the placement of a JAX tree's leaves. Imports neither Orbax nor Flax."""
