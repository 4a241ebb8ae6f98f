"""Computing only what a result needs.

A tower is a stretch of a graph in which tokens meet only in self-attention. It is rewritten to work on a
matrix of packed tokens, without dead heads and neurons, padding, or tokens that nothing reads.

`finding.py` and `blocks.py` read a tower's values from the graph, `trimming.py` drops what is not needed,
and `lean.py` writes the rest as a graph of its own, in which regions are then found. `tower.py` stands in for
the original nodes, and asks `prelude.py` and `layout.py` where each call's tokens go.
"""
