"""`fuse=True` for a whole model. `sparta_tune.graph` does the work."""
