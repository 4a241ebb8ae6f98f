"""Hugging Face models: their folders, and their attention."""
