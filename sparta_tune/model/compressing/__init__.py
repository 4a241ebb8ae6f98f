"""Swapping linear layers for ones that hold only their kept values."""
