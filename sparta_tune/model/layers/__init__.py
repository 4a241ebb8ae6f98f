"""Finding the layers that are pruned, and patching them."""
