"""Kernels that read bitmap storage where it lies."""
