"""Sparse torch modules. Each is right before it is tuned, through plain torch. In a mask, True means keep."""

from sparta_tune.nn.attention import SparseAttention
from sparta_tune.nn.bitmap import BitmapLinear
from sparta_tune.nn.conv import SparseConv1d, SparseConv2d
from sparta_tune.nn.csr import CsrLinear
from sparta_tune.nn.linear import SparseLinear
from sparta_tune.nn.matmul import SparseMatMul
from sparta_tune.nn.signal import SignalLinear
from sparta_tune.nn.softmax import SparseSoftmax

__all__ = [
    "BitmapLinear",
    "CsrLinear",
    "SignalLinear",
    "SparseAttention",
    "SparseConv1d",
    "SparseConv2d",
    "SparseLinear",
    "SparseMatMul",
    "SparseSoftmax",
]
