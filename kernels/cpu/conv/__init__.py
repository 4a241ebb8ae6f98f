"""Convolution with a sparse weight."""
