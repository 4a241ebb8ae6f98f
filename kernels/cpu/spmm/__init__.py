"""A linear layer's primitives: SpMM, and the weight's gradient."""
