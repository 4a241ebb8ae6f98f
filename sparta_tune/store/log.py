"""Trial logs: JSON Lines, one measured candidate a line."""

import contextlib
import gzip
import itertools
import json
import math
import secrets
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from sparta_tune.backends import Device
from sparta_tune.families import Config
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.store.winner import is_key, winner_key

FORMAT = 1
_THUMBNAIL_SIDE = 48


def describe(problem: Problem, device: Device) -> dict[str, Any]:
    """A problem as a log holds it: its key, with the exact rows and the number of kept entries."""
    return {**winner_key(problem, device), "rows": problem.rows, "nnz": problem.mask.nnz}


def thumbnail(mask: Mask) -> list[str]:
    """A picture of the mask: a string for each band of rows, with each cell's density from "0" to "f"."""
    height, width = mask.matrix_shape
    if not height * width:
        return []
    row_edges, column_edges = (
        np.linspace(0, n, min(n, _THUMBNAIL_SIDE) + 1).astype(int) for n in (height, width)
    )
    widths = np.diff(column_edges)
    bands = []
    for start, stop in itertools.pairwise(row_edges):
        kept = np.add.reduceat(mask.column_counts(start, stop), column_edges[:-1])
        # The root spreads out low densities, and rounding up keeps "0" for cells that are truly empty.
        levels = np.ceil(15 * np.sqrt(kept / (widths * (stop - start)))).astype(int)
        bands.append("".join(f"{level:x}" for level in levels.tolist()))
    return bands


@dataclass(frozen=True)
class Trial:
    name: str
    """The layer."""
    problem: dict[str, Any]
    family: str
    config: Config
    work: dict[str, float]
    estimate_ms: float
    status: str = "ok"
    """"ok", or why there is no time: "wrong", "failed" (to compile or run), "crashed" or "hung"."""
    ms: float | None = None
    detail: str = ""

    @property
    def identity(self) -> str:
        """Equal for trials of one family with one config."""
        return repr((self.family, sorted(self.config.items())))


class TrialLog:
    """A new file in `folder`, made at the first line. Each process has its own, so lines never mix."""

    def __init__(self, folder: Path, on_error: Callable[[OSError], None]) -> None:
        self.folder = folder
        self.path = folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S%f}-{secrets.token_hex(4)}.jsonl"
        self._on_error = on_error

    def add(self, trial: Trial) -> None:
        self.write("trial", asdict(trial))

    def write(self, kind: str, fields: dict[str, Any]) -> None:
        self.append(json.dumps({"format": FORMAT, "kind": kind, **fields}) + "\n")

    def append(self, lines: str) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(lines)
        except OSError as error:
            self._on_error(error)


def read_lines(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    """The fields of each sound line of this kind, in a plain or gzipped log. A kill may cut the last one."""
    opened = gzip.open if path.suffix == ".gz" else open
    with opened(path, "rb") as file, contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error):
        for line in file:
            try:
                fields = json.loads(line)
                wanted = (fields.pop("format"), fields.pop("kind")) == (FORMAT, kind)
            except (ValueError, KeyError, TypeError, AttributeError):
                continue
            if wanted:
                yield fields


def read_trials(path: Path) -> Iterator[Trial]:
    for fields in read_lines(path, "trial"):
        try:
            trial = Trial(**fields)
            sound = (
                is_key(trial.problem)
                and isinstance(trial.config, dict)
                and min(trial.problem["rows"], trial.problem["nnz"]) >= 0
                and all(0 < ms < math.inf for ms in (trial.estimate_ms, 1 if trial.ms is None else trial.ms))
                and all(math.isfinite(trial.work[name]) for name in ("flops", "bytes", *trial.work))
            )
        except (TypeError, KeyError):
            continue
        if sound:
            yield trial
