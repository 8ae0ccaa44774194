"""The stages in order, for the command line, the pytest plugin and Python."""
