"""Finds the trained weights that belong to a supposed average, and compares the two."""
