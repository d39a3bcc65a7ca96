"""Finds the rules between a PyTorch model and its port, by running both."""
