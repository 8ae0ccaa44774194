"""What runs inside a Python that is on the dry GPU. It imports nothing else of harness."""
