"""The version on every pickled state, so that a later release can open it and an earlier one can say why not.

A state holds plain values, masks, tensors, and objects that have such a state themselves. The import paths of
their classes are part of the format: `released_paths.py` maps those that have moved.
"""

from typing import Any

FORMAT = 3


def versioned(**state: Any) -> dict[str, Any]:
    return {"format": FORMAT, **state}


def require_readable(version: int) -> None:
    if version > FORMAT:
        raise ValueError(
            f"this model was saved in format {version} by a later sparta_tune, and this one reads up to "
            f"{FORMAT}; upgrade sparta_tune"
        )
