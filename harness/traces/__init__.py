"""A torch profiler trace: reading it, and where its time went. It imports no torch."""
