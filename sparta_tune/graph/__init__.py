"""Fusion across layers: capturing a model's graph, and replacing regions of it with kernels.

`capture.py` gets the graph and `normalise.py` brings it to a few forms. Then each of the `PATTERNS` of every
module in this package yields `Match`es (`region.py`), which `rewrite.py` replaces. A new kind of region is
one such module, with a primitive in `ops` and its families in `kernels`. `search.py` finds its winners.
"""
