"""SpMM in 8-bit integers. `quantisation.py` says how operands are rounded."""
