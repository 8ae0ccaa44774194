"""Code that runs inside a Python process on the dry GPU. It imports nothing else of harness."""
