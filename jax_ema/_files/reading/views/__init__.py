"""The decision as users see it: `Checkpoint`, its parts, its warnings and `inspect`'s report."""
