"""`read`: from candidates, through evidence, to one decision on which copy is the average."""
