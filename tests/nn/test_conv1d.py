import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import sparta_tune
from sparta_tune.nn import SparseConv1d
from tests.model.winners import close, launches, run_sparse, tuned, with_twin


def pruned_conv(*args, **options):
    conv = nn.Conv1d(*args, **options)
    sparta_tune.sparsify.prune(conv, 0.7, types=nn.Conv1d)
    return conv


@given(
    ins=st.sampled_from([1, 19]),
    taps=st.integers(1, 10),
    stride=st.sampled_from([1, 2, 5]),
    padding=st.integers(0, 3),
    dilation=st.integers(1, 3),
    length=st.integers(30, 3000),
    transposed=st.booleans(),
)
def test_any_window_matches_torch(ins, taps, stride, padding, dilation, length, transposed):
    conv, twin = with_twin(pruned_conv(ins, 21, taps, stride, padding, dilation))
    x = torch.randn(2, length, ins).mT if transposed else torch.randn(2, ins, length)
    tuned(conv, x)
    found = run_sparse(conv, x)
    close(found, twin(x))
    assert found.is_contiguous()


@pytest.mark.parametrize(
    "options",
    [{"padding": 2, "padding_mode": "reflect"}, {"padding": "same"}, {"padding": "valid", "bias": False}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_other_paddings_and_an_unbatched_signal(options):
    conv, twin = with_twin(pruned_conv(5, 7, 4, **options))
    x = torch.randn(5, 40)
    tuned(conv, x)
    close(run_sparse(conv, x), twin(x))


def test_a_much_shorter_signal_still_runs_sparse():
    conv, twin = with_twin(pruned_conv(4, 9, 3, 2))
    tuned(conv, torch.randn(1, 4, 8000))
    x = torch.randn(3, 4, 700)
    close(run_sparse(conv, x), twin(x))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_given_mask_applies_to_results_and_gradients(wrapped):
    conv, mask = nn.Conv1d(6, 9, 3, 2, 1), torch.rand(9, 6, 3) < 0.3
    twin, x = copy.deepcopy(conv), torch.randn(2, 6, 30, requires_grad=True)
    prune.custom_from_mask(twin, "weight", mask)
    sparse = SparseConv1d(conv) if wrapped else conv
    if wrapped:
        sparse.set_mask(mask)
    tuned(sparse, x, masks=None if wrapped else {"": mask}, backward=True)
    found = torch.autograd.grad(run_sparse(sparse, x).relu_().square().sum(), [x, conv.weight, conv.bias])
    expected = torch.autograd.grad(twin(x).relu().square().sum(), [x, twin.weight_orig, twin.bias])
    close(found, expected, 1e-4)


@pytest.mark.filterwarnings("error:.*lru_cache")
def test_copies_and_compiles():
    model, twin = with_twin(nn.Sequential(pruned_conv(6, 9, 3), nn.GELU()))
    x = torch.randn(2, 6, 50)
    tuned(model, x)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(run_sparse(other, x), twin(x))
    with launches() as counts:
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert counts.total() == 1
    close(*(torch.autograd.grad(out.sum(), m[0].bias) for out, m in [(y, model), (twin(x), twin)]))


def test_bad_input_names_the_cause():
    with pytest.raises(TypeError, match=r"takes an nn\.Conv1d, not Conv2d"):
        SparseConv1d(nn.Conv2d(2, 2, 1))
    conv = pruned_conv(6, 9, 3)
    tuned(conv, torch.randn(1, 6, 9))
    for shape, message in [((1, 5, 9), "6 channels"), ((1, 6, 2), "Kernel size"), ((1, 6, 1, 9), "conv1d")]:
        with pytest.raises(RuntimeError, match=message):
            conv(torch.randn(shape))
