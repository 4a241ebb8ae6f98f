"""Saved binaries are trusted by `layout_version`, so what a plan gives its kernel must not change without it.

`python -m tests.conformance.test_layout_versions` records the families whose version is not on file.
"""

import hashlib
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from sparta_tune.backends.cpu import Cpu
from sparta_tune.backends.cpu.isa.x86 import AVX512
from sparta_tune.families import families
from sparta_tune.kernels.cpu.signature import Signature
from sparta_tune.ops import all_ops
from tests.conformance.harness import problems

RECORDS = Path(__file__).with_name("layout_versions.json")
DEVICE = Cpu("any", AVX512, threads=2, l1=32 << 10, l2=1 << 20, openmp=True, features=AVX512.extensions)
VERSIONED = {
    f"{op} {name} {family.layout_version}": family
    for op in all_ops()
    for name, family in families(op, "cpu").items()
    if family.layout_version is not None
}


def fingerprint(family, case, dtype, config):
    """A digest of the kernel's arguments, the plan's values for them, and a packed weight."""
    problem, seen = problems(family.op, getattr(torch, dtype))[case], []

    def bind(signature, kernel, **fixed):
        values = {name: np.asarray(value).astype(np.int64).tolist() for name, value in fixed.items()}
        seen.append([(name, kind, values.get(name)) for name, kind in signature.kinds.items()])
        return mock.Mock()

    with mock.patch.object(Signature, "bind", bind):
        plan = family.plan(problem, config, DEVICE, None)
    assert seen, "a family with a layout version binds its arguments through a Signature"
    if all_ops()[family.op].packs_first:
        count = len(all_ops()[family.op].sample(problem, torch.Generator())[0])
        packed = plan.pack((torch.arange(count) % 255 - 127).to(problem.dtype))
        seen += [t.view(torch.uint8).tolist() for t in (packed if isinstance(packed, tuple) else [packed])]
    return hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", VERSIONED)
def test_a_layout_changes_only_with_its_version(name):
    record = json.loads(RECORDS.read_text()).get(name)
    assert record, f"run python -m {__name__}"
    assert fingerprint(VERSIONED[name], *record[:-1]) == record[-1], (
        "raise the family's layout_version, or delete its record if saved binaries are still right"
    )


def test_every_compiled_family_has_a_version():
    known = [family for op in all_ops() for family in families(op, "cpu").values()]
    compiled = [family for family in known if ".kernels.cpu." in type(family).__module__]
    assert [family.name for family in compiled if family.layout_version is None] == []


def new_record(family):
    """For the largest case that the family serves."""
    served = (
        (problem.mask.nnz, case, dtype, configs[-1])
        for dtype in ("float32", "bfloat16")
        for case, problem in enumerate(problems(family.op, getattr(torch, dtype)))
        if (configs := list(family.configs(problem, DEVICE)))
    )
    _, *choice = max(served, key=lambda choice: choice[0])
    return [*choice, fingerprint(family, *choice)]


if __name__ == "__main__":
    known = json.loads(RECORDS.read_text())
    lines = [f'"{n}": {json.dumps(known.get(n) or new_record(VERSIONED[n]))}' for n in sorted(VERSIONED)]
    RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
