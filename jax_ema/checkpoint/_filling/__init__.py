"""The leaves of a model that is given as `like`, and how stored values get into them."""
