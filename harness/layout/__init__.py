"""Parallel layouts: their knobs, the rules that make one legal, and the space of them."""
