"""`load_ema`: a checkpoint's average, made into a whole model."""
