"""Masked softmax, and its gradient."""
