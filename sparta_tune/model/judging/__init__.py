"""Whether a tuned model is close enough to its dense self, and faster."""
