"""Masks in files: .smtx (DLMC), .mtx and .mtx.gz (Matrix Market), .npz (SciPy's, or ours) and .npy (dense).

Every reader checks the sizes in the header before it allocates, and none runs pickled code.
"""

from __future__ import annotations

import contextlib
import gzip
import math
import os
import re
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from sparta_tune.masks import convert, csr, matrix_market
from sparta_tune.masks.csr import Csr

NPZ_VERSION = 1

# What NumPy, SciPy and zipfile raise on damaged content. Failing to open a file stays an OSError.
_DAMAGE = (
    ValueError,
    TypeError,
    KeyError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def _numbers(line: str, what: str) -> np.ndarray:
    if not re.search(r"[^0-9\s,+-]", line, re.ASCII):  # where older NumPy would stop, with no error
        with contextlib.suppress(ValueError):
            return np.fromstring(line.replace(",", " ").strip(), np.int64, sep=" ")
    raise ValueError(f"expected whole numbers in {what}: {line.strip()[:60]!r}")


def _read_smtx(path: Path) -> Csr:
    with path.open(encoding="utf-8-sig") as file:
        lines = (line for line in file if not line.isspace())
        header = _numbers(next(lines, ""), "the header, 'rows, cols, nnz'").tolist()
        if len(header) != 3:
            raise ValueError(f"the header has {len(header)} numbers, expected 'rows, cols, nnz'")
        shape, nnz = csr.check_shape(header[:2]), header[2]
        csr.check_nnz(nnz)
        indptr = _numbers(next(lines, ""), "the line of row offsets")
        indices = _numbers(next(lines, ""), "the line of columns")
        if extra := next(lines, ""):
            raise ValueError(f"expected three lines, found a fourth: {extra.strip()[:60]!r}")
    if len(indices) != nnz:
        raise ValueError(f"the header promises {nnz} entries, but {len(indices)} columns are listed")
    return csr.from_compressed(indptr, indices, shape, require_sorted=True)


def _read_mtx(path: Path) -> Csr:
    return matrix_market.parse(path.read_bytes(), path.stat().st_size)


def _read_mtx_gz(path: Path) -> Csr:
    return matrix_market.parse(gzip.decompress(path.read_bytes()), path.stat().st_size)


def _check_members(archive: zipfile.ZipFile) -> None:
    """Refuse arrays that are too long, or longer than their data, from their headers alone."""
    for member in archive.infolist():
        with archive.open(member) as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        size = math.prod(shape)
        if size > csr.MAX_NNZ:
            raise ValueError(f"{member.filename} has {size:,} entries, and the limit is {csr.MAX_NNZ:,}")
        if not dtype.hasobject and size * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} promises {size:,} entries in {member.file_size} bytes")


def _read_npz(path: Path) -> Csr:
    import scipy.sparse

    with zipfile.ZipFile(path) as archive:
        _check_members(archive)
    size = path.stat().st_size
    with np.load(path, allow_pickle=False) as arrays:
        if "mask_version" in arrays:
            version = arrays["mask_version"].item()
            if version != NPZ_VERSION:
                raise ValueError(f"its format version is {version}, and this release reads {NPZ_VERSION}")
            shape = csr.check_stored_shape(arrays["mask_shape"].tolist(), size)
            return csr.from_compressed(arrays["indptr"], arrays["indices"], shape)
        if len(arrays.files) == 1:
            return _from_dense(arrays[arrays.files[0]], path)
        if "format" not in arrays:
            raise ValueError(f"expected a SciPy sparse matrix or one array, found the arrays {arrays.files}")
        csr.check_stored_shape(arrays["shape"].tolist(), size)
    return convert.from_scipy(scipy.sparse.load_npz(path))


def _read_npy(path: Path) -> Csr:
    return _from_dense(np.lib.format.open_memmap(path, mode="r"), path)


def _from_dense(array: np.ndarray, path: Path) -> Csr:
    csr.check_stored_shape(array.shape, path.stat().st_size)  # with no columns, rows take no bytes
    return convert.from_binary(array)


def _require_matrix(mask: Csr, suffix: str) -> None:
    if len(mask.shape) != 2:
        raise ValueError(f"a {suffix} file holds a matrix, but the mask has shape {mask.shape}: use .npz")


def _write_smtx(mask: Csr, file: BinaryIO) -> None:
    _require_matrix(mask, ".smtx")
    file.write(f"{mask.shape[0]}, {mask.shape[1]}, {len(mask.indices)}\n".encode())
    for numbers in (mask.indptr, mask.indices):
        for start, stop in csr.strip_ranges(len(numbers), 1):
            file.write(" ".join(map(str, numbers[start:stop].tolist())).encode() + b" ")
        file.write(b"\n")


def _write_mtx(mask: Csr, file: BinaryIO) -> None:
    import scipy.io

    _require_matrix(mask, ".mtx")
    matrix = csr.to_scipy(mask, np.ones(len(mask.indices), np.float32))
    scipy.io.mmwrite(file, matrix, field="pattern", symmetry="general")


def _write_mtx_gz(mask: Csr, file: BinaryIO) -> None:
    with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
        _write_mtx(mask, cast(BinaryIO, compressed))


def _write_npz(mask: Csr, file: BinaryIO) -> None:
    # SciPy's own layout plus two fields, so that scipy.sparse.load_npz reads the matrix view.
    np.savez(
        file,
        mask_version=NPZ_VERSION,
        mask_shape=mask.shape,
        format=b"csr",
        shape=csr.matrix_shape(mask.shape),
        indptr=mask.indptr,
        indices=mask.indices,
        data=np.broadcast_to(True, len(mask.indices)),
    )


def _write_npy(mask: Csr, file: BinaryIO) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "|b1", "fortran_order": False, "shape": mask.shape})
    for start, stop in csr.strip_ranges(*csr.matrix_shape(mask.shape)):
        file.write(csr.to_strip(mask, start, stop).tobytes())


_FORMATS: dict[str, tuple[Callable[[Path], Csr], Callable[[Csr, BinaryIO], None]]] = {
    ".smtx": (_read_smtx, _write_smtx),
    ".mtx": (_read_mtx, _write_mtx),
    ".npz": (_read_npz, _write_npz),
    ".npy": (_read_npy, _write_npy),
    ".mtx.gz": (_read_mtx_gz, _write_mtx_gz),
}
SUFFIXES = tuple(_FORMATS)


def _suffix(path: Path) -> str:
    for suffix in SUFFIXES:
        if path.name.lower().endswith(suffix):
            return suffix
    raise ValueError(f"{path}: a mask file ends in one of {', '.join(SUFFIXES)}, got {path.suffix!r}")


def load(path: Path) -> Csr:
    read, _ = _FORMATS[_suffix(path)]
    with path.open("rb") as file:
        if not file.read(1):
            raise ValueError(f"{path} is not a readable mask: the file is empty")
    try:
        return read(path)
    except _DAMAGE as error:
        raise ValueError(f"{path} is not a readable mask: {error}") from error


def save(mask: Csr, path: Path) -> None:
    _, write = _FORMATS[_suffix(path)]
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {path.parent} does not exist")
    path = path.resolve()  # Write through a link, as open() would.
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            write(mask, file)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
