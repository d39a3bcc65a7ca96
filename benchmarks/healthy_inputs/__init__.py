"""The inputs of benchmarks/healthy.py. Their expected values come from the live models."""
