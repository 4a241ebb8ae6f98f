"""Sparsity patterns. True means keep, everywhere."""

from sparta_tune.masks.bitmap import BitmapMask
from sparta_tune.masks.files import SUFFIXES
from sparta_tune.masks.mask import Mask, MaskLike, as_mask

__all__ = ["SUFFIXES", "BitmapMask", "Mask", "MaskLike", "as_mask"]
