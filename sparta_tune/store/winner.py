"""The record of a search's result, and the key that it is kept under."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparta_tune.backends import Device
from sparta_tune.families import DENSE, Config, Family
from sparta_tune.ops import Problem

Key = dict[str, Any]


PROBLEM_FIELDS = {
    "op": str,
    "shape": list,
    "mask": str,
    "params": dict,
    "rows": int,
    "dtype": str,
    "tf32": bool,
}
OPTIONAL_FIELDS = {"precision": str}
"""Fields of a problem that its key has only where they are set, so that other keys stay as they are."""
_FORMAT_1_FAMILIES = {
    "attention": "block compact gather scattered tiled",
    "attention_grad": "block compact gather scattered tiled",
    "conv2d": "block unstructured",
    "matmul": "block compact gather unstructured",
    "sddmm": "block compact gather unstructured",
    "softmax": "block compact elementwise",
    "softmax_grad": "block compact elementwise",
    "spmm": "bitmap block compact few_rows gather gemv patterns semi_structured staged unstructured",
    "weight_grad": "block dots gather",
}
"""The families of the release whose winners do not say which they met."""
ANY = "any processor"
"""The device of a winner that the cost model chose, and that was timed nowhere."""
SPEED_FIELDS = ("device", "features", "multiprocessors", "threads", "rows")
"""Fields of a key that decide only how fast a kernel is, from the most important to the least."""


def winner_key(problem: Problem, device: Device) -> Key:
    """Everything that decides which kernel is fastest, as plain JSON values."""
    key = problem_key(problem) | hardware_key(device)
    # With a precision, features decide which kernels compete. Without, the key is that of format 1.
    if problem.precision and device.features:
        key["features"] = " ".join(sorted(device.features))
    return key


def problem_key(problem: Problem) -> Key:
    optional = {name: value for name in OPTIONAL_FIELDS if (value := getattr(problem, name)) is not None}
    return {
        "op": problem.op,
        "shape": list(problem.mask.shape),
        "mask": problem.mask.digest,
        "params": dict(problem.params),
        "rows": problem.bucket,
        "dtype": str(problem.dtype).removeprefix("torch."),
        "tf32": problem.tf32,
        **optional,
    }


def hardware_key(device: Device) -> Key:
    return {"target": device.target, **device.signature}


def hardware_of(key: Key) -> Key:
    return {name: value for name, value in key.items() if name not in PROBLEM_FIELDS | OPTIONAL_FIELDS}


def is_key(key: Key) -> bool:
    """Whether what was read from a file has the fields of a key."""
    fields = PROBLEM_FIELDS | {"target": str, "device": str}
    return (
        isinstance(key, dict)
        and all(isinstance(key.get(name), kind) for name, kind in fields.items())
        and all(isinstance(key[name], kind) for name, kind in OPTIONAL_FIELDS.items() if name in key)
        and all(isinstance(size, int) for size in key["shape"])
    )


def differences(here: Key, there: Key) -> list[str]:
    """The most important first."""
    here, there = (key | key.get("params", {}) | {"params": None} for key in (here, there))
    here |= {name: here.get(name) for name in OPTIONAL_FIELDS}
    names = [name for name in here if there.get(name) != here[name]]
    names.sort(key=lambda name: SPEED_FIELDS.index(name) if name in SPEED_FIELDS else -1)
    return [f"{name} is {here[name]} here and {there.get(name)} there" for name in names]


def digest(value: Any) -> str:
    """A file name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Winner:
    key: Key
    family: str
    config: Config
    rows: int
    """The rows at which the two times were measured."""
    dense_ms: float
    tuned_ms: float
    source: str | None = None
    """The digest of the source that was checked; None for plain torch."""
    binary: str | None = None
    """The name of its binary in the cache."""
    profile: list[list[float]] = field(default_factory=list)
    """`[rows, tuned_ms, dense_ms]` at a few row counts, in order, for calls outside the tuned bucket."""
    reason: str = ""
    complete: bool = True
    """False where the time budget ended the search early, so that a later call searches again."""
    features: list[str] = field(default_factory=list)
    """The device's features that its binary uses."""
    layout_version: int | None = 1
    """Its family's, when the binary was checked. Records that have none are of the first."""
    met: list[str] | None = None
    """The families that served its problem when it won. None in format 1: see `rivals`."""
    cold: bool = False
    """Whether it was timed for a model whose weights come from memory, and not from the cache."""
    disturbed: bool = False
    """Whether other work disturbed its timings, so that a later call searches again."""
    like: str = ""
    """The digest of the mask that was searched and timed, where this one only had the result checked."""
    estimates: dict[str, float] = field(default_factory=dict)
    """Each family's best estimate, where the search may stand for other masks with the same estimates."""
    checked: bool = True
    """False where its kernel could not run where it was built. It is checked before it is bound."""

    @property
    def rivals(self) -> set[str]:
        """The families that need not challenge it."""
        met = _FORMAT_1_FAMILIES.get(self.key["op"], "").split() if self.met is None else self.met
        return {DENSE, self.family, *met}

    @property
    def is_sound(self) -> bool:
        return self.complete and not self.disturbed

    def lead(self, rows: int) -> float:
        """Dense time over its own at `rows`, from the measurements on either side."""
        if not self.profile:
            return 0.0
        at, tuned, dense = zip(*self.profile, strict=True)
        return float(np.interp(rows, at, dense) / np.interp(rows, at, tuned))

    def obstacle(self, device: Device) -> str:
        """Why `device` cannot execute this winner's kernel, or "" if it can, however fast."""
        if self.family == DENSE:
            return ""
        if self.key["target"] not in device.targets:
            return f"its kernels are for {self.key['target']}, and this is {device.target}"
        missing = sorted(set(self.features) - device.features)
        return f"its kernels need {', '.join(missing)}, which this device lacks" if missing else ""

    def view(self, device: Device) -> Device:
        """`device` with only the instructions that this winner was chosen among, if it can run it."""
        had = self.key.get("features", "").split() if "precision" in self.key else device.features
        return device.with_instructions(self.key["target"], {*self.features, *had} & device.features)

    def is_current(self, family: Family, problem: Problem, device: Device) -> bool:
        """Whether the binary that this winner was checked with suits the plans that `family` makes now."""
        try:
            source = family.source(problem, self.config, device)
        except KeyError:  # a knob that the family has gained since
            return False
        if family.layout_version is None or source is None or self.source is None:
            return self.source == (source and source.digest)
        return self.layout_version == family.layout_version and set(self.features) == source.features


def fittest(winners: Sequence[Winner], rows: int) -> Winner | None:
    """Of those that were tuned for the nearest rows on either side, the one with the larger lead.

    Leads alone would not do: each was timed apart, and past its last measurement it is only a guess.
    """
    below = max((winner.rows for winner in winners if winner.rows <= rows), default=None)
    above = min((winner.rows for winner in winners if winner.rows >= rows), default=None)
    near = [winner for winner in winners if winner.rows in (below, above)]
    return max(near, key=lambda winner: (winner.lead(rows), -abs(math.log(winner.rows / rows))), default=None)
