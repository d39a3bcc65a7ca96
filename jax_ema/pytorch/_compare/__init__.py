"""Runs a PyTorch model beside its port, and finds where they part."""
