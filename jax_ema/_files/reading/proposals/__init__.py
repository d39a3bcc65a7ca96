"""Lists what could be an average, and on which ground. A proposal decides nothing."""
