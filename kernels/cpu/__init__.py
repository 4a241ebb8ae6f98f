"""CPU families, in a package for each module of `ops`.

A module whose name ends in `_kernel` emits TensorIR, as `tir` does. These import TVM, so other modules import
them only inside a `build` function.
"""
