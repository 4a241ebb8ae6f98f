"""Ways to make one tensor sparse. Users reach them through `sparsify`."""
