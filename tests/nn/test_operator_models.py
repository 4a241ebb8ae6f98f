"""The matmul, softmax and attention modules under tune, torch.compile, copying and saving."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import sparta_tune
from sparta_tune.nn import SparseAttention, SparseMatMul, SparseSoftmax
from tests.model.winners import run_sparse, tuned
from tests.nn.operators import (
    assert_close,
    assert_matches,
    masked_attention,
    masked_softmax,
    randn,
    random_mask,
)


class TwoWays(nn.Module):
    """Attention twice, fused and as a chain, under masks of one shape."""

    def __init__(self, first, second):
        super().__init__()
        self.masks = first, second
        self.fused = SparseAttention(first)
        self.scores = SparseMatMul(out_mask=second, transpose_b=True, compressed=True)
        self.softmax = SparseSoftmax(nn.Softmax(-1), second, temperature=4, compressed=True)
        self.mix = SparseMatMul(a_mask=second, compressed=True)

    def forward(self, x):
        x = self.fused(x, x, x)
        return self.mix(self.softmax(self.scores(x, x)), x)

    def reference(self, x):
        for mask in self.masks:
            x = masked_attention(x, x, x, mask)
        return x


def two_ways(size, density=0.3, stack=()):
    return TwoWays(*(random_mask(*stack, size, size, density=density, seed=seed) for seed in range(2)))


def families_run(model):
    slots = [slot for module in model.children() for slot in module.operator.slots]
    return [{kernel.family for kernel in slot._choices.values()} for slot in slots]


def test_a_softmax_is_tuned_by_itself():
    mask = torch.rand(2048, 1024) > 0.99
    softmax = sparta_tune.nn.SparseSoftmax(torch.nn.Softmax(dim=-1), mask=mask)
    report = sparta_tune.tune(softmax, sample_inputs=[torch.rand(2048, 1024)])
    assert report.trials > 0
    assert_matches(softmax, lambda x: masked_softmax(x, mask), randn(2048, 1024))


def test_a_tuned_model_trains_copies_saves_and_compiles():
    model, x = two_ways(600, density=0.01), randn(1, 2, 600, 16)
    report = sparta_tune.tune(model, x, backward=True, max_trials=2, algo="grid")
    passes = {(layer.name, layer.direction) for layer in report.layers}
    assert passes == {(name, way) for name, _ in model.named_children() for way in ("forward", "backward")}
    assert_matches(model, model.reference, x)
    assert not model.state_dict()

    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    for twin in (copy.deepcopy(model), torch.load(saved, weights_only=False)):
        assert_matches(torch.compile(twin, fullgraph=True, backend="aot_eager"), model.reference, x)
        assert families_run(twin) == families_run(model)

    winners = model.fused.operator.attend.winners
    model.fused.set_mask(model.masks[1])
    assert model.fused.operator.attend.earlier == winners
    assert_close(model.fused(x, x, x), masked_attention(x, x, x, model.masks[1]))


@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_modules_follow_batches_and_masks(stack, dynamic):
    model = two_ways(17, stack=stack)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for batch in (2, 3):
        assert_close(compiled(x := randn(batch, 2, 17, 16)), model.reference(x))
    model.masks = model.masks[1], model.masks[0]
    model.fused.set_mask(model.masks[0])
    for module in (model.scores, model.softmax, model.mix):
        module.set_mask(model.masks[1])
    assert_matches(compiled, model.reference, x)


def test_compiled_attention_takes_a_key_mask_under_autocast():
    mask, key_mask, x = random_mask(17, 17), random_mask(2, 17, density=0.7), randn(2, 2, 17, 8)
    with torch.autocast("cpu", torch.bfloat16):
        found = torch.compile(SparseAttention(mask), fullgraph=True, backend="aot_eager")(x, x, x, key_mask)
    assert found.dtype == torch.bfloat16
    assert_close(found, masked_attention(x, x, x, mask, key_mask))


MASK = random_mask(5, 7)
OPERATORS = {
    "matmul": (SparseMatMul(b_mask=MASK), [(5, 7), (2, 3, 5)]),
    "sddmm": (SparseMatMul(out_mask=MASK, compressed=True), [(2, 5, 3), (3, 7)]),
    "softmax": (SparseSoftmax(nn.Softmax(-2), MASK), [(2, 5, 7)]),
    "attention": (SparseAttention(MASK), [(2, 2, 5, 4), (2, 1, 7, 4), (2, 1, 7, 4), None]),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name):
    module, shapes = OPERATORS[name]
    tensors = [shape and randn(*shape).requires_grad_() for shape in shapes]
    arguments = module.operator.id, *tensors, *[False] * module.operator.lowers
    assert set(torch.library.opcheck(getattr(torch.ops.sparta_tune, name), arguments).values()) == {"SUCCESS"}


def test_inference_mode_first_does_not_spoil_training():
    model, x = pickle.loads(pickle.dumps(two_ways(17))), randn(1, 2, 17, 16)
    with torch.inference_mode():
        assert_close(model(x), model.reference(x))
    assert_matches(model, model.reference, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@torch.no_grad()
def test_tracers_see_a_tuned_operator_or_its_plain_form():
    module, x, other = SparseSoftmax(nn.Softmax(-1), MASK), randn(2, 5, 7), randn(2, 5, 7, seed=1)
    tuned(module, x)
    assert_close(run_sparse(make_fx(module)(x), other), masked_softmax(other, MASK))
    with pytest.warns(UserWarning, match="left behind"):
        assert_close(run_sparse(torch.jit.trace(module, x), other, kernels=0), masked_softmax(other, MASK))


def test_the_meta_device_gives_shapes():
    assert two_ways(17)(torch.empty(3, 2, 17, 16, device="meta")).shape == (3, 2, 17, 16)
