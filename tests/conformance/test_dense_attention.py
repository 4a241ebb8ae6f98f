"""The dense attention kernel against torch's own, on operands as models pass them."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from sparta_tune.backends import open_device
from sparta_tune.families import families
from tests.conformance.cases_dense_attention import problems
from tests.conformance.harness import check, kernel_for, nan_empty

PROBLEM = problems(torch.float32)[1]
HEADS, KV_HEADS, DIM = PROBLEM["heads"], PROBLEM["kv_heads"], PROBLEM["dim"]


def attend(*operands):
    device, family = open_device("cpu"), families("dense_attention", "cpu")["packed"]
    config = {"tile": 48, "span": 128}
    plan = family.plan(PROBLEM, config, device, kernel_for(device, family.source(PROBLEM, config, device)))
    return plan.run(nan_empty, *operands).transpose(1, 2)


def projections(queries, keys):
    """Slices of one wider matrix."""
    parts = torch.randn(2, max(queries, keys), HEADS + 2 * KV_HEADS, DIM).split(
        [HEADS, KV_HEADS, KV_HEADS], 2
    )
    return [part[:, :size].transpose(1, 2) for part, size in zip(parts, (queries, keys, keys), strict=True)]


@given(
    queries=st.integers(1, 110),
    keys=st.integers(1, 300),
    broadcast=st.tuples(*[st.booleans()] * 4),
    dropped=st.sampled_from([None, -math.inf, torch.finfo(torch.float32).min]),
    density=st.sampled_from([0.0, 0.05, 0.9]),
    expanded=st.booleans(),
    scale=st.sampled_from([0.2, -1.0, 0.0]),
)
def test_any_mask_matches_torch(queries, keys, broadcast, dropped, density, expanded, scale):
    q, k, v = projections(queries, keys)
    whole = (2, HEADS, queries, keys)
    mask = torch.rand([1 if same else size for size, same in zip(whole, broadcast, strict=True)]) < density
    mask[0, ..., keys // 2 + 1 :] = False
    mask = mask if dropped is None else torch.randn(mask.shape).masked_fill(~mask, dropped)
    mask = mask.expand(whole) if expanded else mask
    exact = [t.double() if t.is_floating_point() else t for t in (q, k, v, mask)]
    expected = scaled_dot_product_attention(*exact, scale=scale, enable_gqa=True)
    torch.testing.assert_close(attend(q, k, v, mask, scale, False, True), expected.float(), atol=2e-5, rtol=0)


@given(queries=st.integers(1, 200), keys=st.integers(1, 200))
def test_causal_matches_torch(queries, keys):
    q, k, v = projections(queries, keys)
    expected = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(attend(q, k, v, None, DIM**-0.5, True, True), expected)


def test_nan_is_where_the_written_out_form_has_it():
    q, k, v = projections(20, 150)
    q[0, 1, 3, 5] = k[1, 0, 7, 0] = math.nan
    mask = torch.zeros(20, 150)
    mask[11] = -math.inf
    keys, values = (t.repeat_interleave(HEADS // KV_HEADS, 1) for t in (k, v))
    expected = (q @ keys.mT * 0.1 + mask).softmax(-1) @ values
    torch.testing.assert_close(attend(q, k, v, mask, 0.1, False, False), expected, equal_nan=True)


@pytest.mark.parametrize("case", [4, 6])
def test_bfloat16_is_right_on_the_portable_twin(case):
    device = dataclasses.replace(open_device("cpu"), features=frozenset())
    family = families("dense_attention", "cpu")["packed_bfloat16"]
    check(family, problems(torch.float32)[case], {"tile": 48, "span": 128}, device)
