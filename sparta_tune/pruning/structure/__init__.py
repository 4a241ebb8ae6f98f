"""Removing whole heads, neurons and sublayers.

`sublayers.py` finds them, and `cut.py` holds the model at a smaller size without touching its weights.
`answers.py` says which outputs count, and `sensing.py` how much each value matters to them. `surgeon.py`
orders a sublayer's groups, `allocation.py` shares a price between the sublayers, and `shrinking.py` applies
its choice and refits what is left to the dense model's `streams.py`.
"""
