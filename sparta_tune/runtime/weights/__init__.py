"""A layer's pattern, how its parameter holds the weight, and all that is derived from that one's values."""

from sparta_tune.runtime.weights.base import Weight
from sparta_tune.runtime.weights.compressed import BitmapWeight, CsrWeight
from sparta_tune.runtime.weights.dense import DenseWeight

__all__ = ["BitmapWeight", "CsrWeight", "DenseWeight", "Weight"]
