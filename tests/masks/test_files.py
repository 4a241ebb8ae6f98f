import gzip
import io
import re
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from sparta_tune.masks import SUFFIXES, Mask, files

DENSE = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
SMTX = "3, 3, 3\n0 2 2 3 \n0 2 1 \n"
BANNER = "%%MatrixMarket matrix "
MTX = BANNER + "coordinate real general\n% a comment\n3 3 3\n3 2 1.5\n1 1 0\n1 3 -2\n"


def load_text(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return Mask.load(folder / name)


def refused(path, cause):
    return pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{cause}")


def npy_header(shape, descr="|b1"):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    return header.getvalue()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip(tmp_path, suffix, strip_entries):
    shapes = [(1, 1), (7, 7), (5, 17), (0, 3), (3, 0)]
    if suffix.startswith(".np"):
        shapes += [(9,), (2, 3, 4)]
    path = tmp_path / f"a mask é{suffix}"
    for shape in shapes:
        for density in (0, 0.3, 1):
            mask = Mask(np.random.default_rng(0).random(shape) < density)
            mask.save(str(path))
            assert Mask.load(path) == mask
    assert list(tmp_path.iterdir()) == [path]


def test_other_programs_read_what_is_saved(tmp_path):
    for suffix in SUFFIXES:
        Mask(DENSE).save(tmp_path / f"m{suffix}")
    assert (tmp_path / "m.smtx").read_text() == SMTX
    assert scipy.io.mmread(tmp_path / "m.mtx").toarray().tolist() == DENSE
    assert scipy.io.mmread(tmp_path / "m.mtx.gz").toarray().tolist() == DENSE
    assert scipy.sparse.load_npz(tmp_path / "m.npz").toarray().tolist() == DENSE
    assert np.load(tmp_path / "m.npy").tolist() == DENSE


@pytest.mark.parametrize(("name", "text"), [("m.smtx", SMTX), ("m.mtx", MTX)], ids=["smtx", "mtx"])
def test_text_as_editors_save_it(tmp_path, name, text):
    variants = [text, "\ufeff" + text, text.replace("\n", "\r\n"), text.rstrip(), text.rstrip() + " "]
    for variant in [*variants, text + "\n\n", text.replace("\n", "\n\n"), text.replace(" ", "\t")]:
        assert load_text(tmp_path, name.upper(), variant) == Mask(DENSE)


@pytest.mark.parametrize("ending", ["", "\n", "\n\n", " \n \n"])
def test_smtx_with_no_entries(tmp_path, ending):
    assert load_text(tmp_path, "m.smtx", "2, 3, 0\n0 0 0" + ending) == Mask(np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n", [[1, 1], [1, 0]]),
        ("coordinate integer skew-symmetric\n2 2 1\n2 1 4\n", [[0, 1], [1, 0]]),
        ("coordinate complex hermitian\n2 2 1\n2 1 0 0\n", [[0, 1], [1, 0]]),
        ("coordinate real general\n1 2 2\n1 2 1\n1 2 -1\n", [[0, 1]]),
        ("array real general\n2 2\n1.5\n0\n3\n0\n", [[1, 1], [0, 0]]),
        ("array real symmetric\n2 2\n0\n2\n3\n", [[0, 1], [1, 1]]),
        ("array real general\n2 3\n.5\n-0.\n1.0D-03\n0e5 % note\n-Inf\nnan\n", [[1, 1, 1], [0, 0, 1]]),
        ("array integer general\n1 2\n0.0\n-3.00\n", [[0, 1]]),
        ("coordinate pattern general\n1 2 1\n1 2 0.5 2024-01-02\n", [[0, 1]]),
    ],
)
def test_kinds_of_matrix_market(tmp_path, text, expected):
    assert load_text(tmp_path, "m.mtx", BANNER + text) == Mask(expected)


@pytest.mark.parametrize(
    ("kind", "body", "line", "found"),
    [
        ("array real", "1 2\n1\n0,5", 4, "0,5"),
        ("array real", "1 1\n0x1p3", 3, "0x1p3"),
        ("array real", "1 1\n0.0.5", 3, "0.0.5"),
        ("array real", "1 1\n0 5", 3, "0 5"),
        ("array integer", "1 1\n0.5", 3, "0.5"),
        ("array complex", "1 1\n0 0,5", 3, "0,5"),
        ("coordinate real", "20 20 1\n\n1 1.2e1 3", 4, "1.2e1"),
        ("coordinate real", "20 20 1\n1 1.5", 3, "1.5"),
        ("coordinate real", "20 20 1\n1 1 0,5", 3, "0,5"),
        ("coordinate pattern", "20 20 1\n1 1e1", 3, "1e1"),
        ("coordinate pattern", "2000 2000 1\n1 1,000", 3, "1,000"),
        ("coordinate pattern", "2000 2000 1\n1 1.000", 3, "1.000"),
        ("coordinate pattern", "2000 2000 1\n1 1\u202f000", 3, r"1\u202f000"),
    ],
)
def test_a_number_that_scipy_would_cut_short_is_named(tmp_path, kind, body, line, found):
    with refused(tmp_path / "m.mtx", f"Line {line}: expected .*, found '{re.escape(found)}'"):
        load_text(tmp_path, "m.mtx", f"{BANNER}{kind} general\n{body}\n")


def test_a_tiny_file_cannot_claim_a_huge_shape(tmp_path):
    rows = 2**27
    text = MTX.replace("3 3 3", f"{rows} 3 3").encode()
    (tmp_path / "m.mtx").write_bytes(text)
    (tmp_path / "m.mtx.gz").write_bytes(gzip.compress(text))
    (tmp_path / "m.smtx").write_text(SMTX.replace("3, 3, 3", f"{rows}, 3, 3"))
    (tmp_path / "m.npy").write_bytes(npy_header((rows, 0)))
    np.savez(tmp_path / "dense.npz", np.zeros((rows, 0)))
    for layout in ("coo", "csc", "dia", "bsr"):
        scipy.sparse.save_npz(
            path := tmp_path / f"{layout}.npz", scipy.sparse.coo_array(DENSE).asformat(layout)
        )
        np.savez(path, **(dict(np.load(path)) | {"shape": (rows, 3)}))
    tracemalloc.start()
    try:
        for path in tmp_path.iterdir():
            with refused(path, f"claims {rows:,} rows|expected {rows + 1}"):
                Mask.load(path)
        assert load_text(tmp_path, "wide.mtx", MTX.replace("3 3 3", "3 2000000000 3")).nnz == 3
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_scipy_npz_with_unsorted_and_repeated_indices(tmp_path):
    data = np.array([1.0, 0.0, -1.0, 2.0])
    matrices = [
        scipy.sparse.csr_matrix((data, [2, 0, 2, 1], [0, 3, 3, 4]), shape=(3, 3)),
        scipy.sparse.csc_array((data, [0, 2, 0, 0], [0, 1, 2, 4]), shape=(3, 3)),
        scipy.sparse.coo_array((data, ([0, 2, 0, 0], [2, 1, 2, 0])), shape=(3, 3)),
        scipy.sparse.bsr_array(np.array(DENSE), blocksize=(1, 1)),
        scipy.sparse.dia_array(np.array(DENSE)),
    ]
    for matrix in matrices:
        scipy.sparse.save_npz(tmp_path / "m.npz", matrix)
        assert Mask.load(tmp_path / "m.npz").digest == Mask(DENSE).digest


def test_dense_arrays_as_numpy_saves_them(tmp_path):
    np.save(tmp_path / "m.npy", np.asfortranarray(DENSE, ">f4"))
    np.savez_compressed(tmp_path / "m.npz", mask=DENSE)
    assert Mask.load(tmp_path / "m.npy") == Mask.load(tmp_path / "m.npz") == Mask(DENSE)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("m.txt", SMTX, r"ends in one of \.smtx"),
        ("m.smtx", "", "empty"),
        ("m.smtx", "3, 3\n", "header has 2 numbers"),
        ("m.smtx", "rows, cols, nnz\n", "whole numbers in the header"),
        ("m.smtx", "3, 3, 3\n0 2 2 3\n0 2\n", "promises 3 entries, but 2"),
        ("m.smtx", "3, 3, 3\n0 2 3\n0 2 1\n", "3 row offsets, expected 4"),
        ("m.smtx", "3, 3, 3\n0 2 1 3\n0 2 1\n", "must not decrease, but row 1"),
        ("m.smtx", "3, 3, 3\n0 2 2 3\n0 3 1\n", "column index 3"),
        ("m.smtx", "3, 3, 3\n0 2 2 3\n2 0 1\n", "must increase in each row, but row 0 has 2, 0"),
        ("m.smtx", "3, 3, 3\n0 2 2 3\n0 2 1.5\n", "whole numbers in the line of columns"),
        ("m.smtx", SMTX + "1 1 1\n", "fourth"),
        ("m.smtx", "99999999999, 3, 3\n", "limit"),
        ("m.smtx", "3, 3, 99999999999\n", "limit"),
        ("m.mtx", SMTX, "Line 1"),
        ("m.mtx", MTX.replace("1 1 0", "% note\n1 1 0"), "Line 5"),
        ("m.mtx", MTX.replace("1 1 0", "4 1 0"), "Line 5"),
        ("m.mtx", MTX.replace("1 1 0", "1 1 0\0"), "line 5 holds a NUL"),
        ("m.mtx", MTX.replace("1 1 0\n", ""), "Truncated"),
        ("m.mtx", MTX.replace("3 3 3", "99999999999 3 3"), "limit"),
        ("m.mtx", MTX.replace("3 3 3", "3 3 2000000000"), "promises 2000000000 entries"),
        ("m.mtx", BANNER + "array real general\n40000 40000\n1\n", "promises"),
        ("m.mtx", BANNER + "array real symmetric\n2 3\n1\n1\n1\n", "must be square"),
        ("m.mtx.gz", MTX, "Not a gzipped file"),
        ("m.npz", SMTX, "not a zip file"),
        ("m.npy", SMTX, "magic string"),
    ],
)
def test_damaged_text_names_file_and_cause(tmp_path, name, text, cause):
    with refused(tmp_path / name, cause):
        load_text(tmp_path, name, text)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shape": (10**12, 3)}, "limit"),
        ({"indices": [0, 7, 1]}, "index 7"),
        ({"format": "csc", "indptr": [0, 900, 2, 3]}, "must not decrease"),
        ({"format": "zzz"}, "Unknown format"),
        ({"data": np.array([1, None, 1])}, "Object arrays"),
        ({"mask_version": 2}, "version is 2"),
    ],
)
def test_damaged_npz_names_file_and_cause(tmp_path, changes, cause):
    arrays = {"format": "csr", "shape": (3, 3), "indptr": [0, 2, 2, 3], "indices": [0, 2, 1], "data": [1] * 3}
    np.savez(tmp_path / "m.npz", **(arrays | changes))
    with refused(tmp_path / "m.npz", cause):
        Mask.load(tmp_path / "m.npz")


def test_binary_headers_are_checked_before_allocating(tmp_path):
    for size, cause in [(10**12, "limit"), (10**9, "promises")]:
        with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
            archive.writestr("indices.npy", npy_header((size,), "<i8"))
        with refused(tmp_path / "m.npz", cause):
            Mask.load(tmp_path / "m.npz")
    (tmp_path / "m.npy").write_bytes(npy_header((10**6, 10**6)))
    with refused(tmp_path / "m.npy", "greater than file size"):
        Mask.load(tmp_path / "m.npy")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_damage_gives_a_mask_or_a_value_error(tmp_path, suffix):
    path = tmp_path / f"m{suffix}"
    Mask(DENSE).save(path)
    whole = path.read_bytes()
    rng = np.random.default_rng(0)
    for at in rng.permutation(len(whole))[:100]:
        for damaged in (whole[:at], whole[:at] + rng.bytes(1) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                mask = Mask.load(path)
            except ValueError as error:
                assert str(path) in str(error)
            else:
                assert suffix[-1] != "z" or mask == Mask(DENSE)  # Only .npz and .gz have a checksum.


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_disk(mask, file):
        file.write(b"half")
        raise OSError("No space left on device")

    path = tmp_path / "m.smtx"
    Mask(DENSE).save(path)
    with pytest.raises(ValueError, match=r"shape \(1, 3, 3\): use \.npz"):
        Mask([DENSE]).save(path)
    monkeypatch.setitem(files._FORMATS, ".smtx", (None, fill_disk))
    with pytest.raises(OSError, match="No space"):
        Mask([[1]]).save(path)
    assert path.read_text() == SMTX
    assert list(tmp_path.iterdir()) == [path]


def test_missing_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.npz"):
        Mask.load(tmp_path / "absent.npz")
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        Mask(DENSE).save(tmp_path / "absent" / "m.npz")


@pytest.mark.parametrize(("symmetry", "count", "nnz"), [("symmetric", 6, 9), ("skew-symmetric", 3, 6)])
def test_a_cut_triangle_is_not_filled_with_zeros(tmp_path, symmetry, count, nnz):
    path, header = tmp_path / "cut.mtx", f"%%MatrixMarket matrix array real {symmetry}\n% note\n\n3 3\n"
    path.write_text(header + "1\n" * count)
    assert Mask.load(path).nnz == nnz
    path.write_text(header + "1\n" * (count - 1))
    with pytest.raises(ValueError, match=rf"cut\.mtx.*lists {count} entries, found {count - 1}"):
        Mask.load(path)
