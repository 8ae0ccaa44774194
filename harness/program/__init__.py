"""The rank program: what one rank runs, saves and holds, as a list of named work."""
