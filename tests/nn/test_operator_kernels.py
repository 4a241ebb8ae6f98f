"""The matmul, softmax and attention modules with each CPU family bound, whether or not it would win."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparta_tune.backends import open_device
from sparta_tune.backends.cpu.isa import x86
from sparta_tune.families import families
from sparta_tune.masks import Mask
from sparta_tune.nn import SparseAttention, SparseMatMul, SparseSoftmax
from sparta_tune.runtime.recording import recording
from sparta_tune.store import Winner, winner_key
from tests.conformance import harness
from tests.nn.operators import (
    assert_close,
    assert_matches,
    masked_attention,
    masked_softmax,
    randn,
    random_mask,
)

KNOBS = {
    ("softmax", "elementwise"): {"chunk": 512},
    ("softmax", "block"): {"block": 4, "chunk": 512},
    ("matmul", "unstructured"): {"vectors": 2, "prefetch": True, "pack": False},
    ("matmul", "block"): {"members": 2, "vectors": 4, "pack": False},
    ("sddmm", "unstructured"): {"members": 4, "span": 16},
    ("sddmm", "block"): {"members": 8, "vectors": 1},
    ("attention", "tiled"): {"vectors": 2, "span": 32},
    ("attention", "scattered"): {"members": 4},
}
SOFTMAX, PRODUCT, ATTENTION = ["elementwise", "block"], ["unstructured", "block"], ["tiled", "scattered"]


@functools.cache
def binary(source):
    return open_device("cpu").compile(source)


def bound(module, name, *inputs):
    """The module, with family `name` on every slot that these inputs reach, forward and backward."""
    with recording([module.operator], backward=True) as calls, torch.no_grad():
        module(*inputs)
    assert set(calls) == set(module.operator.slots)
    for slot, seen in calls.items():
        for problem, device in seen:
            config = KNOBS[slot.op.removesuffix("_grad"), name]
            source = families(slot.op, "cpu")[name].source(problem, config, open_device(device))
            slot.bind(
                problem,
                device,
                Winner(winner_key(problem, open_device(device)), name, config, problem.rows, 1.0, 1.0),
                binary(source),
            )
    return module


def window(rows=45, columns=70):
    return Mask.sliding_window((rows, columns), 36).to_dense() & random_mask(rows, 1, density=0.95)


def examples(name):
    """`(module, reference, inputs(batch))` for each module that has a family of this name."""
    mask = window()

    def inputs(*shapes):
        return lambda batch: [randn(batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]

    if name in SOFTMAX:
        yield SparseSoftmax(nn.Softmax(-1), mask), lambda x: masked_softmax(x, mask), inputs((45, 70))
    if name in PRODUCT:
        yield SparseMatMul(b_mask=mask), lambda a, b: a @ (b * mask), inputs((19, 45), (45, 70))
        yield SparseMatMul(out_mask=mask), lambda a, b: a @ b * mask, inputs((45, 19), (19, 70))
    if name in ATTENTION:
        shapes = (2, 45, 16), (1, 70, 16), (1, 70, 5)
        yield SparseAttention(mask), lambda q, k, v: masked_attention(q, k, v, mask), inputs(*shapes)


NAMES = sorted({name for _, name in KNOBS})


@pytest.mark.parametrize("name", NAMES)
def test_a_winner_serves_every_batch(name):
    for module, reference, inputs in examples(name):
        bound(module, name, *inputs(16))
        for batch in (0, 1, 15, 17, 300):
            assert_matches(module, reference, *inputs(batch))
        for slot in module.operator.slots:
            assert {kernel.family for kernel in slot._choices.values()} == {name}


@pytest.mark.parametrize("name", NAMES)
def test_any_number_of_threads_and_of_callers(name):
    before = torch.get_num_threads()
    for module, reference, inputs in examples(name):
        bound(module, name, *inputs(3))
        try:
            for threads in (1, 5):
                torch.set_num_threads(threads)
                assert_matches(module, reference, *inputs(3))
        finally:
            torch.set_num_threads(before)
        calls = [inputs(batch) for batch in range(1, 9)]
        with ThreadPoolExecutor(4) as pool:
            for found, tensors in zip(pool.map(module, *zip(*calls, strict=True)), calls, strict=True):
                assert_close(found, reference(*tensors))


@pytest.mark.parametrize("name", NAMES)
def test_operands_at_odd_addresses_between_nans(name):
    def framed(tensor):
        memory = torch.full((tensor.numel() + 200,), torch.nan)
        return memory[101 : 101 + tensor.numel()].view_as(tensor).copy_(tensor)

    for module, reference, inputs in examples(name):
        assert_matches(bound(module, name, *inputs(2)), reference, *map(framed, inputs(2)))


@pytest.mark.parametrize("name", SOFTMAX)
@pytest.mark.parametrize("shift", [-1e6, 1e4])
def test_softmax_of_large_values_among_masked_junk(name, shift):
    mask = random_mask(17, 50, density=0.5)
    junk = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, 0]).repeat(10)
    x = torch.where(mask, 30 * randn(17, 50) + shift, junk)
    module = bound(SparseSoftmax(nn.Softmax(-1), mask, temperature=3), name, x)
    assert_matches(module, lambda x: masked_softmax(x / 3, mask), x)


@pytest.mark.parametrize("name", SOFTMAX)
def test_softmax_treats_kept_nan_and_infinity_as_torch_does(name):
    mask, x = torch.ones(5, 21, dtype=torch.bool), randn(5, 21)
    mask[:, 2] = False
    x[0, 3], x[1, 20], x[2, 0], x[3] = -torch.inf, torch.nan, torch.inf, -torch.inf
    found = bound(SparseSoftmax(nn.Softmax(-1), mask), name, x)(x)
    torch.testing.assert_close(found, masked_softmax(x, mask), equal_nan=True)


@pytest.mark.parametrize("name", SOFTMAX)
def test_softmax_of_a_very_long_row(name):
    mask, x = random_mask(2, 300_007, density=0.9), randn(2, 300_007)
    found = bound(SparseSoftmax(nn.Softmax(-1), mask), name, x)(x)
    torch.testing.assert_close(found.double(), masked_softmax(x.double(), mask), rtol=2e-5, atol=0)


@pytest.mark.parametrize("name", ATTENTION)
def test_key_masks_change_with_no_new_tuning(name):
    mask, (q, k, v) = window(), (randn(3, 2, length, 16, seed=i) for i, length in enumerate((45, 70, 70)))
    module = bound(SparseAttention(mask), name, q, k, v)
    for lengths in ([70, 70, 70], [0, 1, 33]):
        for key_mask in (torch.arange(70) < torch.tensor(lengths)[:, None], random_mask(3, 70)):
            ours = functools.partial(module, key_mask=key_mask)
            assert_matches(ours, functools.partial(masked_attention, mask=mask, key_mask=key_mask), q, k, v)
    assert {kernel.family for kernel in module.operator.attend._choices.values()} == {name}


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("sign", [-1, 1])
def test_attention_with_scores_whose_exponentials_overflow(name, sign):
    mask, (q, k, v) = window(), (randn(1, 1, length, 16, seed=i) for i, length in enumerate((45, 70, 70)))
    q[..., 0], k[..., 0] = 30 * sign, 30
    found = bound(SparseAttention(mask), name, q, k, v)(q, k, v)
    expected = masked_attention(q.double(), k.double(), v.double(), mask)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ATTENTION)
def test_a_nan_query_spoils_its_own_row_only(name):
    mask, (q, k, v) = Mask.causal(40).to_dense(), (randn(1, 1, 40, 16, seed=i) for i in range(3))
    q[0, 0, 7, 3] = torch.nan
    found = bound(SparseAttention(mask), name, q, k, v)(q, k, v)
    torch.testing.assert_close(found, masked_attention(q, k, v, mask), equal_nan=True)


sizes = st.sampled_from([1, 4, 15, 16, 17, 32, 48, 67])
densities = st.sampled_from([0.05, 0.5, 1.0])


@pytest.mark.parametrize("name", PRODUCT)
@given(sizes, sizes, sizes, densities, st.sampled_from("abo"), st.tuples(*[st.booleans()] * 3))
def test_random_products(name, height, depth, width, density, side, flags):
    flip_a, flip_b, shared = flags
    a = randn(2, *((depth, height) if flip_a else (height, depth)), seed=1)
    b = randn(*[2][shared:], *((width, depth) if flip_b else (depth, width)), seed=2)
    mask = random_mask(*{"a": a.shape[-2:], "b": b.shape[-2:], "o": (height, width)}[side], density=density)
    mask[0, 0] = True
    masks = {"out_mask" if side == "o" else f"{side}_mask": mask}

    def reference(a, b):
        a, b = a * mask if side == "a" else a, b * mask if side == "b" else b
        return (a.mT if flip_a else a) @ (b.mT if flip_b else b) * (mask if side == "o" else 1)

    module = SparseMatMul(**masks, transpose_a=flip_a, transpose_b=flip_b)
    assert_matches(bound(module, name, a, b), reference, a, b)


@pytest.mark.parametrize("name", ATTENTION)
@given(sizes, sizes, sizes, sizes, densities, st.sampled_from([1, 3]), st.booleans())
def test_random_attention(name, queries, keys, dim, value_dim, density, kv_heads, per_head):
    mask = random_mask(*[3][not per_head :], queries, keys, density=density)
    shapes = (3, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim)
    tensors = [randn(1, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    module = bound(SparseAttention(mask), name, *tensors)
    assert_matches(module, functools.partial(masked_attention, mask=mask), *tensors)


@pytest.mark.parametrize("isa", [x86.AVX2, x86.SSE], ids=lambda isa: isa.name)
@pytest.mark.parametrize(("op", "name"), [*KNOBS, ("attention_grad", "tiled")])
def test_narrower_instruction_sets(isa, op, name):
    host = open_device("cpu")
    if host.isa.machine != isa.machine or host.lanes <= isa.lanes:
        pytest.skip(f"{isa.name} is not narrower than {host.isa.name}")
    device, family = dataclasses.replace(host, isa=isa), families(op, "cpu")[name]
    served = [p for p in harness.problems(op, torch.float32) if list(family.configs(p, device))]
    for problem in served:
        harness.check(family, problem, KNOBS[op.removesuffix("_grad"), name], device)
    assert served


@pytest.mark.parametrize("name", SOFTMAX)
@pytest.mark.parametrize("value", [torch.finfo(torch.float32).min, torch.finfo(torch.float32).max])
def test_softmax_of_rows_that_hold_only_the_extreme_float(name, value):
    mask, x = window(), torch.full((2, 45, 70), value)
    module = bound(SparseSoftmax(nn.Softmax(-1), mask), name, x)
    torch.testing.assert_close(module(x), (mask / mask.sum(-1, keepdim=True).clamp(min=1)).expand_as(x))
