"""The report's pictures, as PNG. Importing any of these imports matplotlib."""
