"""PyTorch's formats: torch.save, pickles, distributed checkpoints and DeepSpeed's ZeRO."""
