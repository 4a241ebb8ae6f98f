"""Telling what was tuned, where the time goes, and what a call ran."""
