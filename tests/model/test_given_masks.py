"""A given mask is part of the function that a checkpoint holds, and no reader of the weight bypasses it."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d
from torch.nn.utils import parametrizations, prune

import sparta_tune
from sparta_tune.nn import SparseConv2d, SparseLinear
from tests.model.winners import close, pruned, run_sparse, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))
KEEP = torch.rand(24, 24, generator=torch.Generator().manual_seed(2)) < 0.2
IDS = torch.arange(8)


class Autoencoder(nn.Module):
    def __init__(self, wrap=lambda layer: layer):
        super().__init__()
        self.encode = wrap(pruned(nn.Linear(24, 24), 0.5))

    def forward(self, x):
        return self.encode(x).relu() @ self.encode.weight


class Attention(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(24, 2)

    def __call__(self, x):
        return super().__call__(x, x, x)[0]


def tied():
    model = nn.Sequential(nn.Embedding(24, 24), nn.Linear(24, 24))
    model[1].weight = model[0].weight
    return model


def hooked():
    with torch.no_grad():
        return prune.identity(nn.Linear(24, 24), "weight")


MODELS = {
    "linear": (lambda: nn.Linear(24, 24), X, {"": KEEP}),
    "conv": (lambda: nn.Conv1d(8, 24, 3), X[None], {"": KEEP.view(24, 8, 3)}),
    "attention": (Attention, X, {"in_proj_weight": KEEP.repeat(3, 1), "out_proj": ~KEEP}),
    "hooked": (hooked, X, {"": KEEP}),
}


def train(model, x, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("then", ["nothing", "old momentum", "a dense checkpoint", "an edit", "a pickle"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_plain_model_loads_the_function_that_ran(kind, then):
    build, x, masks = MODELS[kind]
    model, plain = build(), build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    train(model, x, optimizer)
    before = copy.deepcopy(list(model.parameters()))
    tuned(model, x, masks=masks)
    close(list(model.parameters()), before, 0)
    if then == "a pickle":
        torch.save(model, file := io.BytesIO())
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    if then == "old momentum":
        train(model, x, optimizer)
    if then in ("a dense checkpoint", "a pickle"):
        model.load_state_dict(build().state_dict())
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if then == "an edit":
            for parameter in model.parameters():
                parameter.data += 0.1
        ran = run_sparse(model, x)
        plain.load_state_dict(model.state_dict())
        close(plain(x), ran, 1e-4)


@torch.no_grad()
def test_save_pretrained_holds_the_masks_of_transposed_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=24, n_embd=24, n_layer=1, n_head=2)
    model, twin = with_twin(transformers.GPT2LMHeadModel(config).eval())
    masks = {"transformer.h.0.attn.c_proj": ~KEEP}
    for name, keep in masks.items():
        twin.get_submodule(name).weight *= keep
    tuned(model, IDS[None], masks=masks)
    model.save_pretrained(tmp_path)
    for one in (model, transformers.GPT2LMHeadModel.from_pretrained(tmp_path)):
        close(one(IDS[None]).logits, twin(IDS[None]).logits)


@pytest.mark.parametrize("build", [tied, lambda: parametrizations.weight_norm(nn.Linear(24, 24))])
def test_a_tied_or_computed_weights_checkpoint_loads_only_under_its_mask(build):
    model, same, other, plain = (build() for _ in range(4))
    x, name = (IDS, "1") if build is tied else (X, "")
    for one, keep in ((model, KEEP), (same, KEEP), (other, ~KEEP)):
        tuned(one, x, masks={name: keep})
    same.load_state_dict(model.state_dict())
    close(same(x), model(x))
    for one in (other, plain):
        with pytest.raises(RuntimeError, match="weight_given_mask"):
            one.load_state_dict(model.state_dict())


@pytest.mark.parametrize("is_conv", [False, True])
def test_a_sparse_module_saves_what_it_computes_and_leaves_the_shared_weight(is_conv):
    build = (lambda: nn.Conv2d(6, 24, 2)) if is_conv else (lambda: nn.Linear(24, 24))
    (layer, twin), plain, x = with_twin(build()), build(), X.view(1, 6, 4, 8) if is_conv else X
    sparse = (SparseConv2d if is_conv else SparseLinear)(layer, weight_mask=KEEP.view_as(layer.weight))
    plain.load_state_dict(sparse.state_dict())
    close(plain(x), sparse(x))
    assert torch.equal(layer.weight, twin.weight)


@pytest.mark.filterwarnings("ignore:.*outside its given mask")
@pytest.mark.parametrize("order", [(KEEP, ~KEEP), (None, KEEP), (KEEP, None)])
def test_sparse_modules_on_one_weight_load_back(order):
    model, other = (
        nn.Sequential(*(layer if keep is None else SparseLinear(layer, weight_mask=keep) for keep in order))
        for layer in (nn.Linear(24, 24), nn.Linear(24, 24))
    )
    tuned(model, X)
    other.load_state_dict(model.state_dict())
    close(other(X), model(X))


@pytest.mark.parametrize("wrap", [lambda layer: layer, SparseLinear])
def test_a_mask_that_the_parent_would_bypass_is_refused(wrap):
    model = Autoencoder(wrap)
    with pytest.raises(ValueError, match="would bypass the mask"):
        tuned(model, X, masks={"encode": KEEP})
    before = model(X)
    tuned(model, X)
    with pytest.raises(ValueError, match="would bypass the mask"):
        model.encode.set_mask(KEEP)
    close(run_sparse(model, X), before)
    model.encode.weight.data *= KEEP
    model.encode.set_mask(KEEP)


@pytest.mark.parametrize("wrapped", [False, True])
@torch.no_grad()
def test_a_shallow_copy_of_a_convolution_has_its_own_stride(wrapped):
    conv, x = nn.Conv2d(6, 24, 2), X.view(1, 6, 4, 8)
    conv.weight *= KEEP.view_as(conv.weight)
    conv = SparseConv2d(conv) if wrapped else conv
    tuned(conv, x)
    other = copy.copy(conv)
    close(run_sparse(other, x), conv2d(x, conv.weight, conv.bias))
    other.stride = (2, 2)
    close(other(x), conv2d(x, conv.weight, conv.bias, 2))
    sparta_tune.restore(other)
    close(conv(x), conv2d(x, conv.weight, conv.bias))


def test_a_shallow_copy_of_attention_has_its_own_mode():
    layer, twin = with_twin(pruned(nn.MultiheadAttention(24, 2, dropout=0.5)))
    tuned(layer, (X, X, X))
    other = copy.copy(layer)
    other.training = False
    close(run_sparse(other, X, X, X), twin.eval()(X, X, X))
    assert not torch.allclose(layer(X, X, X)[0], twin(X, X, X)[0])


@pytest.mark.parametrize("kind", ["weight_mask", "input_mask", "output_mask"])
def test_a_shallow_copy_of_a_sparse_linear_has_its_own_mask(kind):
    layer, x = nn.Linear(24, 24), X.repeat(3, 1)
    sparse = SparseLinear(layer, **{kind: KEEP})
    other = copy.copy(sparse)
    other.set_mask(~KEEP)
    close(sparse(x) + other(x), layer(x) + layer.bias * (kind != "output_mask"))
