"""The layout space, the time and memory of a step, and the search."""
