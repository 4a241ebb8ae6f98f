"""The fused kernel for chains of linear layers."""
