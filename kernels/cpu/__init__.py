"""CPU families. `product` is the one micro-kernel for weights, and the other packages hold loops around it.

A module whose name ends in `_kernel` emits TensorIR and declares its arguments. The module beside it lays
out the mask to match, and imports it. TVM itself is imported only once a kernel is built.
"""
