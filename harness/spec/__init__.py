"""TOML to validated models, with errors that name the file, the line and the remedy."""
