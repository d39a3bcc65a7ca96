"""Gives an average and its trained weights the model's own names, however they were stored."""
