"""Placements on a mesh, their propagation, and the collectives that they need."""
