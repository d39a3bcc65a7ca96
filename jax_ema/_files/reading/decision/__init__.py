"""Which proposals are sure averages, which are probable, and what a plain request gets."""
