"""`BitmapLinear` and `compress`'s layouts, against dense layers."""

import binascii
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import sparta_tune
from sparta_tune.nn import BitmapLinear, CsrLinear
from tests.model.winners import close, pruned, run_sparse, tuned


def layer_of(precision=None, shape=(40, 200), seed=0):
    torch.manual_seed(seed)
    dense = pruned(nn.Linear(shape[1], shape[0]), 0.5)
    return BitmapLinear(dense.weight, dense.bias, precision=precision), dense


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_casting_every_tensor_spares_int8_values():
    (layer, dense), x = layer_of("int8"), torch.randn(3, 200)
    expected = dense(x)
    assert error(layer.type(torch.float64)(x.double()), expected) < 2e-2
    assert (layer.weight.dtype, layer.input_dtype) == (torch.int8, torch.float64)


@pytest.mark.parametrize(("precision", "most"), [(None, 1e-6), ("bfloat16", 4e-3), ("int8", 2e-2)])
@pytest.mark.parametrize("is_tuned", [False, True])
def test_results_and_gradients_are_those_of_dense(precision, most, is_tuned):
    layer, dense = layer_of(precision)
    x, grad = torch.randn(2, 5, 200, requires_grad=True), torch.randn(2, 5, 40)
    if is_tuned:
        (entry,) = tuned(layer, x, backward=True).layers
        assert (entry.kernel, entry.precision) == ("in_place", precision)
    y, expected = run_sparse(layer, x) if is_tuned else layer(x), dense(x)
    assert error(y, expected) < most
    for found, wanted in zip(
        *(torch.autograd.grad(t, [x, dense.bias], grad) for t in (y, expected)), strict=True
    ):
        assert error(found, wanted) < most
    assert error(layer.to_linear().weight, dense.weight) < most
    assert error(torch.vmap(layer)(x), expected) < most
    assert layer(x[:0]).shape == (0, 5, 40)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype is torch.bfloat16 and error(layer(x), expected) < 3e-2


def test_kept_values_learn_and_kernels_read_them_in_place():
    (layer, dense), x = layer_of(), torch.randn(8, 200)
    kept = dense.weight != 0
    tuned(layer, x)
    for model in (layer, dense):
        model(x).square().sum().backward()
    close(layer.weight.grad[: layer.nnz], dense.weight.grad[kept], 1e-4)
    layer.weight.data.mul_(2)
    close(run_sparse(layer, x), linear(x, 2 * dense.weight, dense.bias))


def test_an_int8_vector_has_its_documented_layout():
    weight = torch.zeros(2, 130)
    weight[0, 1], weight[0, 9], weight[0, 129], weight[1, 0] = 254, -100, 0.5, -127
    state = BitmapLinear(weight, precision="int8").state_dict()
    bits = [[2, 2, *[0] * 14, 2], [1, *[0] * 16]]
    assert state["header"].tolist() == [2, 2, 130, 0, binascii.crc32(bytes(bits[0] + bits[1]))]
    assert state["bitmap"].tolist() == bits
    assert state["weight"].tolist() == [127, -50, 127, -127, *[0] * 64]
    close(state["scales"], torch.tensor([[2, 0.5 / 127], [1, 0]]))


@pytest.mark.parametrize("precision", [None, "int8"])
def test_state_dicts_pickles_dtypes_and_compile(precision):
    (layer, _), (other, dense), x = layer_of(precision), layer_of(precision, seed=1), torch.randn(4, 200)
    plain = layer(x)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), plain) and torch.equal(
        sparta_tune.compress(dense, like=layer.state_dict())(x), plain
    )
    tuned(layer, x)
    for same in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert torch.equal(run_sparse(same, x), layer(x))
    assert torch.equal(run_sparse(torch.compile(layer, backend="aot_eager", fullgraph=True), x), layer(x))
    assert error(layer.bfloat16()(x.bfloat16()), plain) < 2e-2
    assert error(layer.double()(x.double()), plain) < 2e-2


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("header", lambda t: t + torch.tensor([1, 0, 0, 0, 0]), r"header gives format \[3\]"),
        ("header", lambda t: t + torch.tensor([0, 1, 0, 0, 0]), "expected the shape"),
        ("bitmap", lambda t: t[1:], "bitmap: the bitmap is uint8 of shape"),
        ("bitmap", lambda t: t | 15, "weight has shape"),
        ("weight", lambda t: torch.full_like(t, -128), "level of -128"),
        ("bitmap", lambda t: t.flip(0), "its checksum"),
        ("scales", lambda t: t[:, :1], "scales is torch.float32 of shape"),
        ("scales", lambda t: t / 0, "not finite"),
        ("weight", lambda t: t.float(), "has scales"),
        ("weight", lambda t: t.int(), "weight is torch.int32"),
    ],
)
def test_a_damaged_state_changes_nothing(key, damage, message):
    (layer, _), x = layer_of("int8"), torch.randn(200)
    before, state = layer(x), layer_of("int8", seed=1)[0].state_dict()
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | {key: damage(state[key])})
    assert torch.equal(layer(x), before)


def test_no_kernel_sees_a_vector_that_it_could_overrun():
    (layer, _), x = layer_of(), torch.randn(4, 200)
    tuned(layer, x)
    expected = layer(x)
    layer.weight.data = layer.weight.data.repeat_interleave(2)[::2]
    close(run_sparse(layer, x, kernels=0), expected)
    layer.weight.data = layer.weight.data[:100]
    with pytest.raises(ValueError, match=r"has a weight of shape \(100,\)"):
        layer(x)
    tuned(quantised := layer_of("int8")[0], x)
    quantised.scales.data = quantised.scales.data.T.contiguous().T
    close(run_sparse(quantised, x, kernels=0), quantised.to_linear()(x))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer_of()[0](x[:, 1:])


def stack(*sparsities):
    torch.manual_seed(0)
    return nn.Sequential(*(pruned(nn.Linear(256, 256), s) for s in sparsities)).bfloat16()


def test_fusing_leaves_a_bitmap_where_it_lies():
    first, second = layer_of("int8")[0], layer_of(shape=(200, 40))[0]
    model, x = nn.Sequential(first, nn.GELU(), second).eval(), torch.randn(16, 200)
    tuned(model, x)
    with torch.no_grad():
        expected = model(x)
        sparta_tune.tune(model, x, fuse=True, max_trials=1)
        close(run_sparse(model, x, kernels=2), expected)


def test_smallest_takes_csr_a_bitmap_or_dense_and_csr_says_why_not():
    model, x = stack(0.99, 0.5, 0), torch.randn(3, 256).bfloat16()
    expected, size = model(x), model[1].weight.nbytes
    with pytest.warns(
        UserWarning, match='left 1 dense: in bfloat16, CSR is smaller only above 67%.*"smallest"'
    ):
        sparta_tune.compress(copy.deepcopy(model))
    sparta_tune.compress(model, layout="smallest")
    assert [type(layer) for layer in model] == [CsrLinear, BitmapLinear, nn.Linear]
    assert sum(t.nbytes for t in model[1].state_dict().values()) < 0.58 * size
    close(model(x), expected, 1e-2)


def test_int8_takes_unpruned_layers_and_a_tied_head_and_names_the_rest():
    model = nn.Sequential(nn.Embedding(256, 256).bfloat16(), *stack(0.5, 0.05, 0.5, 0.5, 0, 0))
    model[4].weight, model[6].weight = model[3].weight, model[0].weight
    ids = torch.arange(5)
    expected = model(ids)
    with pytest.warns(UserWarning, match="left 3, 4 dense: its weight is tied"):
        sparta_tune.compress(model, precision={"*": "int8", "5": None})
    assert [isinstance(layer, BitmapLinear) and layer.mask.is_full for layer in model[1:]] == [
        0,
        1,
        0,
        0,
        0,
        1,
    ]
    assert model[1].weight.dtype is torch.int8 and error(model(ids), expected) < 2e-2
    with pytest.raises(ValueError, match="'1' is compressed: prune first"):
        sparta_tune.sparsify.prune(model, 0.7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "coo"}, "layout is 'coo'"),
        ({"layout": "csr", "precision": "int8"}, 'use layout="smallest"'),
        ({"precision": "int4"}, "precision is 'int4'"),
        ({"precision": "int8", "like": {}}, "takes neither"),
        ({"precision": "int8"}, "layer '1': the weight holds NaN"),
    ],
)
def test_compress_refuses_and_changes_nothing(options, message):
    model = stack(0.5, 0.5)
    model[1].weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=message):
        sparta_tune.compress(model, **options)
    assert [type(layer) for layer in model] == [nn.Linear] * 2
