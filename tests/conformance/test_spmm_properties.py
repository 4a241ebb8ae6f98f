"""The CPU linear kernels on random shapes, layouts and thread counts."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparta_tune.backends import open_device
from sparta_tune.families import families
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from tests.conformance.harness import check, kernel_for

TILES = [
    ("spmm", "unstructured", {"vectors": 4, "members": 2, "kinds": "0"}),
    ("spmm", "unstructured", {"vectors": 1, "members": 8, "lanes": 4, "kinds": "0"}),
    ("spmm", "patterns", {"vectors": 3, "members": 4, "kinds": "6"}),
    ("spmm", "block", {"vectors": 4, "members": 4, "kinds": "1"}),
    ("spmm", "few_rows", {"lanes": 4, "gathers": False}),
    ("spmm", "bitmap", {"height": 1}),
    ("spmm", "bitmap", {"height": 4}),
    ("weight_grad", "dots", {"members": 4}),
]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("op", "name", "tile"), TILES)
def test_any_shape_layout_and_thread_count(op, name, tile, threads):
    @settings(max_examples=60)
    @given(
        shape=st.tuples(st.integers(1, 300), st.integers(1, 300)),
        rows=st.integers(1, 200),
        density=st.sampled_from([0.002, 0.05, 0.5]),
        depth=st.sampled_from([16, 48, 512]),
        chunk=st.sampled_from([16, 100, 4096]),
        parts=st.integers(1, 4),
        tuned_threads=st.integers(1, 7),
        run_threads=st.integers(1, 5),
    )
    def right(shape, rows, density, depth, chunk, parts, tuned_threads, run_threads):
        kept = torch.rand(shape, generator=torch.Generator().manual_seed(rows)) < density
        kept[-1, -1] = True
        layout = {"depth": depth, "span": depth, "chunk": chunk, "piece": chunk, "parts": parts, "height": 64}
        device = dataclasses.replace(open_device("cpu"), threads=tuned_threads)
        threads(run_threads)
        problem = Problem(op, Mask(kept), torch.float32, rows)
        check(families(op, "cpu")[name], problem, layout | tile, device, rows=(rows + 33,))

    right()


@pytest.mark.parametrize("name", ["unstructured", "unstructured_int8"])
def test_a_layer_as_wide_as_a_graph_has_a_short_program(name, monkeypatch):
    monkeypatch.setattr("sparta_tune.kernels.cpu.chain.layer._SLOWEST", 100)
    size, chance, device = 150_000, torch.Generator().manual_seed(0), open_device("cpu")
    mask = Mask.from_coo(*torch.randint(size, (2, 50_000), generator=chance), (size, size))
    family, problem = (
        families("spmm", "cpu")[name],
        Problem("spmm", mask, torch.float32, 40, precision="int8"),
    )
    config, values, x = family.configs(problem, device)[0], torch.randn(mask.nnz), torch.randn(40, size)
    plan = family.plan(problem, config, device, kernel_for(device, family.source(problem, config, device)))
    weight = torch.sparse_coo_tensor(
        torch.tensor(np.stack([mask.row_indices(), mask.indices])), values, mask.shape
    )
    found, expected = plan.run(torch.empty, plan.pack(values), x, None), (weight @ x.T).T
    assert (found - expected).norm() / expected.norm() < (0.02 if family.precision else 1e-6)
