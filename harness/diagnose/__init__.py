"""A run of the user's own: what its files say, and where it loses time."""
