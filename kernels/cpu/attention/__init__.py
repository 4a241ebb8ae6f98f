"""Fused attention, and its gradient."""
