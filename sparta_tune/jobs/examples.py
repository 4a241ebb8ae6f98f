"""Texts from a file: one on each line, or the rows of a CSV file with any labels."""

import csv
import io
import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sparta_tune.jobs.text_files import read_start

MOST_CHARACTERS = 1 << 24
_LONGEST_LINE = 2000
"""A longer one is cut into several texts."""
_TABLES = (".csv", ".tsv")
_LABELS = ("label", "labels", "score")


class Example(NamedTuple):
    texts: tuple[str, ...]
    """One, or a pair."""
    label: str = ""
    place: str = ""
    """For errors."""


def read_examples(path: Path, columns: Sequence[str] = (), label: str | None = None) -> list[Example]:
    """From the first `MOST_CHARACTERS`."""
    text = read_start(path, MOST_CHARACTERS)
    is_cut = len(text) > 0.9 * MOST_CHARACTERS and path.stat().st_size > len(text.encode())
    if path.suffix.lower() in _TABLES:
        found = _of_table(path, text, columns, label, is_cut)
    else:
        lines = (line.strip() for line in text.split("\n"))
        parts = (
            textwrap.wrap(line, _LONGEST_LINE) if len(line) > _LONGEST_LINE else [line] for line in lines
        )
        found = [Example((part,)) for part in itertools.chain.from_iterable(parts) if part]
    if not found:
        raise ValueError(f"{path} holds no text")
    return found


def _of_table(
    path: Path, text: str, columns: Sequence[str], label: str | None, is_cut: bool
) -> list[Example]:
    first, _, rest = text.lstrip("\n").partition("\n")
    if is_declared := first.lower().startswith("sep=") and len(first) == 5:  # as Excel reads it
        text = f"\n{rest}"
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter = first[4] if is_declared else max([usual, ";", "\t"], key=first.count)
    csv.field_size_limit(MOST_CHARACTERS)
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=delimiter != "\t"), []
    try:
        for row in reader:
            rows += [(reader.line_num, [cell.strip() for cell in row])] * any(map(str.strip, row))
    except csv.Error as error:
        if not is_cut:
            raise ValueError(f"{path}, line {reader.line_num}: {error}; check its quotes") from None
    if len(rows := rows[: len(rows) - is_cut]) < 2:
        return []
    (_, names), *rows = rows
    for number, row in rows:
        if any(row[len(names) :]):
            raise ValueError(
                f"{path}, line {number} has {len(row)} cells, and the header has {len(names)}: "
                f"put quotes around a text with {delimiter!r} in it"
            )
        row += [""] * (len(names) - len(row))
    at, texts = _places(path, names, [row for _, row in rows], columns, label)
    found = (
        Example(tuple(row[own] for own in texts), "" if at is None else row[at], f"{path}, line {number}")
        for number, row in rows
    )
    return [example for example in found if all(example.texts)]


def _places(
    path: Path, names: list[str], rows: list[list[str]], columns: Sequence[str], label: str | None
) -> tuple[int | None, list[int]]:
    """Of the labels and of the texts. By default, texts are in the other columns that are not numbers."""
    lower = [name.lower() for name in names]
    for name in [*columns, *([label] if label else [])]:
        if lower.count(name.lower()) != 1:
            many = "more than one column" if name.lower() in lower else "no column"
            raise ValueError(f"{path} has {many} {name!r}: its first line is {names!r:.200}")
    if any(_is_number(name) for name in names):
        raise ValueError(f"{path} needs a first line that names its columns, and has {names!r:.200}")
    at = next((lower.index(name) for name in ([label.lower()] if label else _LABELS) if name in lower), None)
    words = [own for own in range(len(names)) if not all(_is_number(row[own] or "0") for row in rows)]
    texts = [lower.index(name.lower()) for name in columns] or [own for own in words if own != at]
    is_prose = [any(" " in row[own] for row in rows) for own in texts]
    if len(texts) not in (1, 2) or (not columns and len(set(is_prose)) > 1):
        raise ValueError(
            f"{path} has the columns {names!r:.200}: say with --columns which one holds the texts, or which "
            "two hold pairs, and with --label which holds any labels"
        )
    return at, texts


def number_in(cell: str) -> float:
    """With a decimal point or a decimal comma."""
    return float(cell.replace(",", "."))


def _is_number(cell: str) -> bool:
    try:
        number_in(cell)
    except ValueError:
        return False
    return True
