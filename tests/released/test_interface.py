"""A program or a script that was written against release 0.1.0 still means the same."""

import json

import pytest

from tests.released.interface import breaks, flags, parameters, signatures
from tests.released.write import FOLDER


def test_public_signatures_and_flags_only_grow():
    present, broken = signatures() | flags(), []
    for name, released in json.loads((FOLDER / "interface.json").read_bytes()).items():
        if name not in present:
            broken.append(f"{name} is gone")
        elif released is not None:
            broken += [f"{name}: {how}" for how in breaks(released, present[name] or [])]
    assert broken == []


def test_a_released_kernel_family_need_implement_nothing_new():
    from sparta_tune.families import Family

    assert Family.__abstractmethods__ <= {"configs", "work", "plan"}


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2, **others: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b moved"]),
        (lambda a, *, b=1, c=2: 0, ["b became KEYWORD_ONLY"]),
        (lambda a, b=1, *, c=3: 0, ["c's default went from 2 to 3"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new, and has no default"]),
    ],
)
def test_what_counts_as_a_break(present, expected):
    assert breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(present)) == expected
