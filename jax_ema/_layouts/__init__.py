"""Which copy in a file is the average: one table entry for each family of checkpoints."""
