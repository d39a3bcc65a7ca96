"""The checkpoints that one run has saved into a folder, with their order and their steps."""
