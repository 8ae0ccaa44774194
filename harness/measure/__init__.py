"""Timing ops on this machine's device."""
