"""Reading Matrix Market text. SciPy parses it, once what SciPy would misread has been refused."""

import io
import re

from sparta_tune.masks import convert, csr
from sparta_tune.masks.csr import Csr

# SciPy stops at the first character that is no part of a number, and drops the rest of the line. These are
# the spellings where that loses nothing: a whole number's ".0", and Fortran's exponent, which makes no zero.
_INDEX = rb"[-+]?+\d++(?:\.0?+)?"  # "1.000" may be a thousand
_WHOLE = rb"[-+]?+\d++(?:\.0*+)?"
_REAL = rb"[-+]?+(?:(?:\d++\.?+\d*+|\.\d++)(?:[eEdD][-+]?+\d++)?|(?i:inf(?:inity)?|nan))"
_VALUES = {"pattern": [], "integer": [_WHOLE], "unsigned-integer": [_WHOLE], "complex": [_REAL, _REAL]}
_SIZES = re.compile(rb"^[^\S\n]*+[^%\s].*", re.MULTILINE)


def parse(text: bytes, file_bytes: int) -> Csr:
    import scipy.io

    # SciPy's parser is native code that can read past a NUL or an unterminated last line.
    text = text.removeprefix(b"\xef\xbb\xbf").rstrip() + b"\n"
    if (nul := text.find(b"\0")) >= 0:
        raise ValueError(f"line {_line_at(text, nul)} holds a NUL byte, expected ASCII or UTF-8 text")
    rows, cols, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(text))
    csr.check_stored_shape((rows, cols), file_bytes)
    csr.check_nnz(entries)
    if entries > 2 * len(text):
        raise ValueError(f"the header promises {entries} entries, but the file has {len(text)} bytes")
    if symmetry != "general" and rows != cols:
        raise ValueError(f"a {symmetry} matrix must be square, but the header says {rows}x{cols}")
    _check_numbers(text, layout, field)
    if rows == 0 or cols == 0:
        return csr.from_coordinates([], [], (rows, cols))
    if layout == "array" and symmetry != "general":  # SciPy would fill a cut triangle with zeros.
        listed = sum(line.lstrip()[:1] not in (b"", b"%") for line in io.BytesIO(text)) - 1
        triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
        if listed != triangle:
            raise ValueError(f"a {symmetry} {rows}x{cols} array lists {triangle} entries, found {listed}")
    matrix = scipy.io.mmread(io.BytesIO(text), spmatrix=False)
    # The array layout lists every entry, so there a zero is the only way to say "dropped".
    return convert.from_nonzeros(matrix) if layout == "array" else convert.from_scipy(matrix)


def _check_numbers(text: bytes, layout: str, field: str) -> None:
    sizes = _SIZES.search(text)
    assert sizes, "SciPy has read them"
    _check_line(text, sizes.start(), [_INDEX] * (2 if layout == "array" else 3))
    numbers = [_INDEX] * (0 if layout == "array" else 2) + _VALUES.get(field, [_REAL])
    # More columns, such as a graph's weights and times, do not change which entry a line with indices keeps.
    rest = rb"[ \t\r]*+[%\n]" if layout == "array" else rb"\s"
    unsound = re.compile(rb"\n(?![ \t]*+(?:%b%b|\r?\n|\Z))" % (rb"[ \t]++".join(numbers), rest))
    if found := unsound.search(text, sizes.end()):
        _check_line(text, found.end(), numbers)
        raise _unexpected(text, found.end(), f"{len(numbers)} number{'s' * (len(numbers) != 1)}")


def _check_line(text: bytes, start: int, numbers: list[bytes]) -> None:
    for number, word in zip(numbers, text[start : text.index(b"\n", start)].split(), strict=False):
        if not re.fullmatch(number, word):
            expected = "a number such as 0.5 or -1e-3" if number is _REAL else "a whole number, in digits"
            raise _unexpected(text, start, expected, word)


def _unexpected(text: bytes, start: int, expected: str, word: bytes | None = None) -> ValueError:
    found = (word or text[start : text.index(b"\n", start)])[:60].decode(errors="replace").strip()
    return ValueError(f"Line {_line_at(text, start)}: expected {expected}, found {found!r}")


def _line_at(text: bytes, offset: int) -> int:
    return text.count(b"\n", 0, offset) + 1
