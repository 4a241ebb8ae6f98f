"""What a sparse module runs on each call: the winners bound to it, its weight's packed copies, and gradients.

`layer.py` is the place to start.
"""
