"""The weights of a checkpoint, read one at a time, with no model code and no pickled code run."""

from sparta_tune.checkpoints.files import CHECKPOINT_SUFFIXES, held
from sparta_tune.checkpoints.folders import checkpoint_files
from sparta_tune.checkpoints.layouts import Compressed, Entry, entries

__all__ = ["CHECKPOINT_SUFFIXES", "Compressed", "Entry", "checkpoint_files", "entries", "held"]
