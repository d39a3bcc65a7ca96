"""Weights from either framework's checkpoints, and into either. The command line's work."""
