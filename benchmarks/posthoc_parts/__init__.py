"""The parts of `posthoc.py`."""
