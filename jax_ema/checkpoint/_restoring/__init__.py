"""`restore` and `adopt`: a whole run from an Orbax checkpoint, checked by name and then read."""
