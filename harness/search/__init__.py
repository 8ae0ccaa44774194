"""The search for the fastest layout that fits, and the questions that follow it."""
