"""`x @ W.T` as one micro-kernel, with a table for each thing that varies.

A *form* (`forms.py`) is a precision: what a lane of activations holds. A *format* (`formats.py`) says how the
weight is packed and walked. An instruction set (`backends/cpu/isa`) says what one step is.
"""
