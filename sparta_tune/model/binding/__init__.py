"""The problems that a model poses, and binding winners to them."""
